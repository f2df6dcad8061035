"""These functions are defined in `chunk`. Import them from there."""

from corpusmill._store.chunk import read_missing, read_notes

__all__ = ["read_missing", "read_notes"]
