"""What ends a controller."""


class CannotWork(Exception):
    pass


class RayLost(Exception):
    """The controller must join Ray anew."""
