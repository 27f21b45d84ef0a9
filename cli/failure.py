"""The two ways in which a command ends badly."""


class Failure(Exception):
    """It cannot work."""

    status = 1


class BadUsage(Failure):
    """The command line or a file is wrong."""

    status = 2
