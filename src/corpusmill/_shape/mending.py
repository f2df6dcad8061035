"""What this module held is now in `cleaning`."""

from corpusmill._shape.cleaning import mend

__all__ = ["mend"]
