"""Pure functions: placement, roll-out, scaling and health."""
