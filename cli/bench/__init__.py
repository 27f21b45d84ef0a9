"""warmgate bench"""

from .command import run

__all__ = ["run"]
