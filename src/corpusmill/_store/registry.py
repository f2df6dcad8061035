"""These functions are defined in `inventory`. Import them from there."""

from corpusmill._store.inventory import known, remember

__all__ = ["known", "remember"]
