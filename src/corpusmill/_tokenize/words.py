"""What this module held is now in `texts`."""

from corpusmill._tokenize.texts import WordBoundaries

__all__ = ["WordBoundaries"]
