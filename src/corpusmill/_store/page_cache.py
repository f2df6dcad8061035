"""The pages read last, shared by the files of a corpus so that memory does not grow with it."""

from collections import OrderedDict
from contextlib import suppress
from typing import Any


class PageCache:
    """Threads share it without a lock, which a DataLoader's fork could inherit held."""

    def __init__(self, pages: int = 1024) -> None:
        self._most = pages
        self._pages: OrderedDict[tuple[str, int], bytes] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return PageCache, (self._most,)  # a DataLoader worker starts with an empty one

    def get(self, key: tuple[str, int]) -> bytes | None:
        try:
            self._pages.move_to_end(key)
            return self._pages[key]
        except KeyError:
            return None

    def put(self, key: tuple[str, int], page: bytes) -> None:
        self._pages[key] = page
        if len(self._pages) > self._most:
            with suppress(KeyError):
                self._pages.popitem(last=False)
