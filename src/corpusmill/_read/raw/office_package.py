"""The parts of a Word or Excel file, under names that are alike in the usual and Strict formats.

Any damage raises `EOFError`, which readers know as such.
"""

import errno
import lzma
import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import Element, fromstring

from corpusmill._base.errors import first_line

_PIECE = 1 << 16


class Package:
    """Only the parts that are asked for are unpacked. `spend` is told of those read whole."""

    def __init__(self, file: Any, spend: Callable[[int], None]) -> None:
        self._spend = spend
        with _unpacking():
            self._archive = zipfile.ZipFile(file)
        members = self._archive.infolist()
        self._members = {x.filename.replace("\\", "/").lower(): x for x in members}

    def size(self, name: str) -> int:
        return self._members[name].file_size if name in self._members else 0

    def pieces(self, name: str) -> Iterator[bytes]:
        if name in self._members:
            with _unpacking(), self._archive.open(self._members[name]) as file:
                while piece := file.read(_PIECE):
                    yield piece

    def read(self, name: str) -> bytes:
        self._spend(self.size(name))
        return b"".join(self.pieces(name))

    def tree(self, name: str) -> Element:
        """Names lose their namespace, but a formula's get `m:`. A missing part is an empty tree."""
        content = self.read(name) or b"<missing/>"
        if b"<!ENTITY" in content.replace(b"\0", b""):  # These could multiply the part's size.
            raise EOFError(f"{name} declares entities")
        try:
            root = fromstring(content)
        except (SyntaxError, ValueError, LookupError) as error:
            raise EOFError(f"{name}: {first_line(error)}") from None
        for element in root.iter():
            element.tag = _short(element.tag)
            if items := element.items():
                element.attrib = {_short(key).removeprefix("m:"): value for key, value in items}
        return root

    def relations(self, name: str) -> dict[str, tuple[str, str]]:
        """Return the kind and the name of each part that this one refers to, by its id."""
        folder, file = posixpath.split(name)
        found = {}
        for link in self.tree(posixpath.join(folder, "_rels", f"{file}.rels")):
            target = posixpath.join("/", folder, unquote(link.get("Target", "")).lower())
            kind = link.get("Type", "").rpartition("/")[2]
            found[link.get("Id", "")] = kind, posixpath.normpath(target).lstrip("/")
        return found


@lru_cache(1000)
def _short(name: str) -> str:
    space, _, local = name.rpartition("}")
    return f"m:{local}" if space.endswith("/math") else local


@contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        raise EOFError(first_line(error)) from None
    except (OSError, lzma.LZMAError) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # The disk or store failed.
            raise
        raise EOFError(first_line(error)) from None


def setting(element: Element | None, *path: str) -> str | None:
    """Return the `val` of the element at the end of a path, or None if that is not there."""
    for tag in path:
        element = None if element is None else element.find(tag)
    return None if element is None else element.get("val", "")


def is_on(value: str | None) -> bool:
    return value not in (None, "0", "false", "off")
