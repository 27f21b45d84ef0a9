"""From the file to running engines: specs, placement, the controller and its actors."""
