"""What this module held is now in `examples`."""

from corpusmill._shape.examples import SAME_ANSWERS

__all__ = ["SAME_ANSWERS"]
