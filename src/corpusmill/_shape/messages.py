"""What this module held is now in `conversations`."""

from corpusmill._shape.conversations import ROLES

__all__ = ["ROLES"]
