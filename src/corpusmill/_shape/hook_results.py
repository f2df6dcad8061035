"""What this module held is now in `hook`."""

from corpusmill._shape.hook import HookResults

__all__ = ["HookResults"]
