"""What runs on each node: actors, and the processes that they keep."""
