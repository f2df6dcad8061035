"""Images as runs of placeholders. No pixel is read: the file only has to be there."""

import os
from typing import Any

import numpy as np

from corpusmill._shape.records import BadRecordError
from corpusmill._tokenize.spans import CONTENT, IMAGE, Span, SpanStyle

_STYLE = SpanStyle("image", 0, IMAGE)


class MissingImageError(BadRecordError):
    def __init__(self, path: str, is_fault: bool = True) -> None:
        super().__init__(
            "missing-image",
            f"the image {path[:200]} is not there"
            + ". Name its folder with --image-dir" * is_fault,
        )
        self.path, self.is_fault = path, is_fault


def exists(folder: str, path: str) -> bool:
    return os.path.isfile(os.path.join(folder, path))


def paths_in(value: Any, key: str) -> list[str]:
    """A path, an object with one as `datasets` saves it, or a list of those."""
    items = [item for item in (value if isinstance(value, list) else [value]) if item]
    paths = [item.get("path") if isinstance(item, dict) else item for item in items]
    if not all(isinstance(path, str) for path in paths):
        raise BadRecordError(
            "invalid-image",
            f"the field {key} holds no path. Save the images as files and name them",
        )
    return paths  # type: ignore[return-value]


class Images:
    def __init__(self, folder: str, placeholder: int, positions: int) -> None:
        self._folder = folder
        self.span: Span = np.full(positions, placeholder, np.uint32), _STYLE

    def check(self, paths: list[str]) -> None:
        for path in paths:
            if not exists(self._folder, path):
                raise MissingImageError(path)

    def put_in(self, spans: list[Span], token: str, count: int) -> list[Span]:
        """In place of each `token` in the record's own text."""
        found: list[Span] = []
        for span, style in spans:
            if isinstance(span, str) and style.flags & CONTENT:
                first, *rest = span.split(token)
                found += [(first, style), *(s for text in rest for s in (self.span, (text, style)))]
            else:
                found.append((span, style))
        if (places := sum(span is self.span for span in found)) != count:
            raise BadRecordError(
                "invalid-image",
                f"the text has {token} {places} times, and the record has {count} images. Mend it",
            )
        return found
