"""Images in documents. Each becomes a span of placeholder ids, and its file is never read."""

import os
from typing import Any

import numpy as np

from corpusmill._read.records import BadRecordError
from corpusmill._tokenize.spans import CONTENT, IMAGE, Span, SpanStyle

_IMAGE_STYLE = SpanStyle("image", weight=0, flags=IMAGE)


class MissingImageError(BadRecordError):
    """A record names an image that is not there. Without `is_fault`, it is simply skipped."""

    def __init__(self, path: str, is_fault: bool = True) -> None:
        detail = f"the image {path[:200]} is not there"
        if is_fault:
            detail += ". Name its folder with --image-dir"
        super().__init__("missing-image", detail)
        self.path, self.is_fault = path, is_fault


def exists(folder: str, path: str) -> bool:
    return os.path.isfile(os.path.join(folder, path))


def paths_in(value: Any, key: str) -> list[str]:
    """Read a field that holds a path, an object with a "path" as `datasets` saves it, or a list."""
    items = [item for item in (value if isinstance(value, list) else [value]) if item]
    paths = [item.get("path") if isinstance(item, dict) else item for item in items]
    if not all(isinstance(path, str) for path in paths):
        raise BadRecordError(
            "invalid-image",
            f"the field {key} holds no path. Save the images as files and name them",
        )
    return paths  # type: ignore[return-value]


class Images:
    """The images in one folder. Each takes `positions` copies of the id `placeholder`."""

    def __init__(self, folder: str, placeholder: int, positions: int) -> None:
        self._folder = folder
        self.span: Span = np.full(positions, placeholder, np.uint32), _IMAGE_STYLE

    def check(self, paths: list[str]) -> None:
        """Raise `MissingImageError` for the first image that is not there."""
        for path in paths:
            if not exists(self._folder, path):
                raise MissingImageError(path)

    def insert(self, spans: list[Span], token: str, count: int) -> list[Span]:
        """Replace each `token` in the record's text with an image, and expect `count` of them."""
        result: list[Span] = []
        inserted = 0
        for content, style in spans:
            if isinstance(content, str) and style.flags & CONTENT:
                first, *rest = content.split(token)
                result.append((first, style))
                for text in rest:
                    result += [self.span, (text, style)]
                inserted += len(rest)
            else:
                result.append((content, style))
        if inserted != count:
            raise BadRecordError(
                "invalid-image",
                f"the text has {token} {inserted} times, and the record has {count} images. "
                "Mend it",
            )
        return result
