"""Saying in plain words how this call differs from the one that made the corpus."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from corpusmill._base.errors import DamagedError
from corpusmill._base.files import display_path
from corpusmill._base.settings import flag
from corpusmill._base.units import first_few, plural
from corpusmill._prepare.chunking import ChunkInput, segment_digest
from corpusmill._prepare.request import Request
from corpusmill._read.formats import about_dumps, is_raw
from corpusmill._store.manifest import ChunkEntry, FileGroup, Manifest, Segment
from corpusmill._tokenize.canonical import differences
from corpusmill._tokenize.tokenizer import load_stored

_NAMED = 5  # So many changed files get a sentence each.
_CHOOSE_FIELDS = ("template", "hook", "chat_template", "keep_field")


class Changes:
    """Compares each file's segments in the earlier manifest with those that this call finds."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._old: dict[str, list[Segment]] = defaultdict(list)
        self._new: dict[str, list[Segment]] = defaultdict(list)
        self._kept_ends: set[str] = set()  # These files still have their old last records.
        self._revised = request.earlier.revised_formats() if request.earlier else []
        self._read_otherwise: dict[str, str] = {}  # These files have one of those formats.
        for group in request.earlier.last_groups if request.earlier else ():
            _collect(self._old, group, group.entries)

    def see_entries(self, group: FileGroup) -> None:
        _collect(self._new, group, group.entries)

    def see_chunk_input(self, group: FileGroup, chunk_input: ChunkInput) -> None:
        _collect(self._new, group, [chunk_input])
        for segment, format in zip(chunk_input.segments, chunk_input.formats, strict=True):
            if format in self._revised and (file := group.file_of(segment)) in self._old:
                self._read_otherwise[file] = format
        # The records of a file that a node has read never come here.
        for segment, blocks in zip(chunk_input.segments, chunk_input.blocks, strict=False):
            file = group.file_of(segment)
            if (old := self._old.get(file)) and len(old) == len(self._new[file]):
                end = old[-1]
                if end.digest == segment.digest or end.digest == segment_digest(
                    blocks, end.records
                ):
                    self._kept_ends.add(file)

    def has_same_records(self) -> bool:
        """Tell whether the records are the same and in the same order, whatever their files."""
        old, new = (
            [segment.digest for segments in side.values() for segment in segments]
            for side in (self._old, self._new)
        )
        return old == new

    def settings(self) -> list[str]:
        """Say how the tokenizer and the options differ."""
        request, earlier = self._request, self._request.earlier
        if earlier is None:
            return []
        shaping = _options(earlier.shaping, request.shaping)
        if not shaping and earlier.shape_revision != request.shape_revision:
            shaping = ["this release makes some examples otherwise than the one that prepared them"]
        return self._tokenizer(earlier) + shaping + _options(earlier.reading, request.reading)

    def _tokenizer(self, earlier: Manifest) -> list[str]:
        old, new = earlier.tokenizer, self._request.tokenizer
        if old.identity == new.info.identity:
            return []
        if old.digest == new.info.digest:
            return ["the tokenizer gives the same ids, but frames or pads a text differently"]
        found = ["its content"]
        with suppress(DamagedError):
            stored = load_stored(self._request.folder.local_tokenizer(old), old)
            found = differences(*(msgspec.json.decode(t.json) for t in (stored, new)))
        was = f" (it was {old.name})" if old.name != new.info.name else ""
        return [f"the tokenizer differs: {', '.join(found)}{was}"]

    def files(self) -> list[str]:
        """Say which files were changed, added, removed or moved."""
        request, earlier = self._request, self._request.earlier
        if earlier is None:
            return []
        # Read another way, the same file gives other records.
        is_comparable = earlier.reading == request.reading and all(
            earlier.shaping.get(way) == request.shaping.get(way)
            for way in earlier.shaping | request.shaping
            if way in _CHOOSE_FIELDS or way.endswith("_key")
        )
        old, new = (
            {file: tuple(s.digest for s in segments) for file, segments in side.items()}
            for side in (self._old, self._new)
        )
        gone = defaultdict(list)
        for file in sorted(old.keys() - new.keys(), reverse=True):
            gone[old[file]].append(file)
        added, moved, changed = [], {}, []
        for file, content in new.items():
            if file not in old and gone.get(content):
                moved[file] = gone[content].pop()
            elif file not in old:
                added.append(file)
            elif content != old[file] and is_comparable and file not in self._read_otherwise:
                is_longer = (
                    file in self._kept_ends and old[file][:-1] == content[: len(old[file]) - 1]
                )
                changed.append(f"{display_path(file)}: {self._change(file, is_longer)}")
        reasons = changed[:_NAMED]
        if changed[_NAMED:]:
            reasons.append(f"{plural(len(changed) - _NAMED, 'more file')} changed")
        if self._read_otherwise:
            formats = ", ".join(sorted(set(self._read_otherwise.values())))
            names = first_few([display_path(file) for file in self._read_otherwise])
            reasons.append(
                f"this release reads {formats} otherwise than the one that prepared {names}"
            )
        removed = sorted(file for files in gone.values() for file in files)
        for files, what in ((added, "added"), (removed, "removed"), (moved, "renamed or moved")):
            if files:
                names = first_few([display_path(file) for file in files])
                reasons.append(f"{plural(len(files), 'file')} {what}: {names}")
        if earlier.made_by < 2 and (any(map(_is_raw, added)) or about_dumps([*removed, *new])):
            reasons.append(
                "an earlier release left out the pages and documents among other files, and took "
                "a dump's index for text"
            )
        order = [was for file in new if (was := moved.get(file, file)) in old]
        kept = set(order)
        if order != [file for file in old if file in kept]:
            reasons.append("the files come in another order")
        return reasons

    def _change(self, file: str, is_longer: bool) -> str:
        more = sum(s.records for s in self._new[file]) - sum(s.records for s in self._old[file])
        if is_longer:
            return f"{plural(more, 'record')} added at the end"
        if more:
            return f"changed, with {plural(abs(more), 'record')} {'more' if more > 0 else 'fewer'}"
        return "its content changed, with as many records as before"


def _is_raw(file: str) -> bool:
    """A workbook's records lie in its sheets, which are named as files within it."""
    return is_raw(file) or is_raw(file.rpartition("/")[0])


def _collect(
    files: dict[str, list[Segment]], group: FileGroup, holders: Iterable[ChunkEntry | ChunkInput]
) -> None:
    for holder in holders:
        for segment in holder.segments:
            files[group.file_of(segment)].append(segment)


def _options(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    reasons = []
    for name in (old | new).keys() - {"framing", "marks", "images"}:
        if old.get(name) == new.get(name):
            continue
        if name == "hook" and old.get(name) and new.get(name):
            reasons.append("the hook differs: its function or its source file changed")
        elif name == "chat_template":
            if old.get(name) and new.get(name):
                reasons.append("the chat template differs, or the special tokens that it can name")
        else:
            before, after = (repr(o[name]) if o.get(name) else "not given" for o in (old, new))
            reasons.append(f"{flag(name)} differs: it was {before} and is now {after}")
    if old.get("template") == new.get("template") and old.get("marks") != new.get("marks"):
        reasons.append("the template's fields were marked differently, or for another EOS")
    return sorted(reasons)
