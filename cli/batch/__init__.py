"""warmgate batch"""

from .command import run

__all__ = ["run"]
