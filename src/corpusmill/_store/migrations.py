"""Converting what earlier releases stored in a corpus, as it is loaded. Nothing is written back.

    revision 0    the first release
    revision 1    corrected tables and JSON that were misread, and examples with tools, reasoning,
                  text parts, weights or a false label
    revision 2    reads the pages and documents among other files, refuses a doubtful text field,
                  joins the lines of a long text, corrected how some chats end, and reads
                  OpenAI's preference pairs, and a workbook's examples as their cells are shown

What a correction cannot have touched is raised to today's revision. So `prepare` only compares
revisions: it reads again a file that has an older one, and tokenizes again a shape that has.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from corpusmill._base.files import Location, read_optional_json
from corpusmill._base.redaction import redacted_url
from corpusmill._read.formats import archive_by_name, expected_format
from corpusmill._read.settings import ReadSettings
from corpusmill._store.manifest import REVISION, FileGroup, InputStamp, Manifest, Progress

# Earlier releases recorded these decisions only in their notes for the user.
_GUESSED_TEXT = ("the text is taken from the field", "the text in ", "all of the field text")
_UNJOINED = ("each paragraph is a document (", "each line is a document (")
# By a revision, this lists the kinds of document that a later one may make otherwise.
_CORRECTED_SINCE = {0: ("marked",), 1: ("chats", "pairs")}


def migrate_manifest(manifest: Manifest) -> None:
    if manifest.made_by:
        return
    stamps = list(_stamps(manifest.file_groups))
    manifest.made_by = min((stamp.revision for stamp in stamps), default=REVISION)
    manifest.is_unjoined = any(_has_note(stamp, _UNJOINED) for stamp in stamps)
    drop_former_options(manifest.reading)
    if "chat_template" in manifest.shaping:  # Only examples and hooks have this.
        manifest.shape_revision = manifest.made_by if _is_corrected(manifest) else REVISION
    for stamp in stamps:
        if _reads_the_same(stamp, manifest):
            stamp.revision = REVISION
    _redact(manifest)


def drop_former_options(options: dict[str, Any]) -> None:
    """--raw-formats decided only which files were read, and their list shows that."""
    options.pop("raw_formats", None)


def old_progress(path: Location) -> Progress | None:
    """A call that was killed under an earlier release reads its files again, in the same way."""
    if not (old := read_optional_json(path, _OldProgress)):
        return None
    is_unjoined = any(_has_note(stamp, _UNJOINED) for stamp in _stamps(old.stretches))
    return Progress(settings="", file_groups=[], is_unjoined=is_unjoined)


class _OldProgress(msgspec.Struct):
    stretches: list[FileGroup]


def _stamps(file_groups: list[FileGroup]) -> Iterator[InputStamp]:
    return (stamp for group in file_groups for stamp in group.inputs)


def _has_note(stamp: InputStamp, starts: tuple[str, ...]) -> bool:
    return any(note.startswith(starts) for note in stamp.notes)


def _is_corrected(manifest: Manifest) -> bool:
    """Tell whether a record may give another document today. A bad one may now give one."""
    if manifest.made_by not in _CORRECTED_SINCE:
        return False
    holds = manifest.counted("holds")
    has_bad_record = any(chunk.info.first_bad for chunk in manifest.chunks())
    return has_bad_record or any(holds.get(kind) for kind in _CORRECTED_SINCE[manifest.made_by])


def _reads_the_same(stamp: InputStamp, manifest: Manifest) -> bool:
    """Tell whether no correction since that reading can have changed the file's records."""
    format = expected_format(stamp.path, manifest.reading.get("format", ""))
    name = format and format.name
    if name in ("txt", "fasta"):
        return True
    may_take_whole_records = "framing" in manifest.shaping
    if may_take_whole_records or _has_note(stamp, _GUESSED_TEXT):
        return False
    if stamp.revision == 1:  # It passed over the pages and documents in an archive.
        return not archive_by_name(stamp.path) and not stamp.passed_over
    return name in ("jsonl", "parquet", "arrow")


def _redact(manifest: Manifest) -> None:
    """The first releases stored whole URLs, whose secrets must not go on into runs and cards."""
    arguments = list(map(redacted_url, manifest.arguments))
    if arguments != manifest.arguments:
        manifest.arguments = arguments
        for stamp in _stamps(manifest.file_groups):
            # With no stamp the file is read again, and the next `prepare` rewrites what names it.
            stamp.path, stamp.stamp = redacted_url(stamp.path), ""


class _UnjoinedReading(ReadSettings, frozen=True, kw_only=True):
    @property
    def joins_long_text(self) -> bool:
        return False


class _FirstRawReading(_UnjoinedReading, frozen=True, kw_only=True):
    @property
    def later_formats(self) -> tuple[str, ...]:
        return "epub", "subtitles"

    @property
    def passes_over_indices(self) -> bool:
        return False

    @property
    def reads_cells_as_shown(self) -> bool:
        return False

    @property
    def refuses_doubt(self) -> bool:
        return False


class _FirstReading(_FirstRawReading, frozen=True, kw_only=True):
    @property
    def reads_raw(self) -> bool:
        return False


def unjoined_reading(settings: ReadSettings) -> ReadSettings:
    """Read for a corpus in which each paragraph or line of a long text is a document."""
    if not settings.joins_long_text:
        return settings
    return _UnjoinedReading(**msgspec.structs.asdict(settings))


def first_reading(settings: ReadSettings, raw_formats: bool | str) -> ReadSettings:
    """Read as revision 1 did, by which the lost corpus of a run of that time is made again.

    `raw_formats` is that former option as the run has stored it.
    """
    kind = _FirstRawReading if msgspec.convert(raw_formats, bool, strict=False) else _FirstReading
    return kind(**msgspec.structs.asdict(settings))


def revision_of(settings: ReadSettings) -> int:
    """Return the revision whose documents a call with these settings is to make."""
    return 1 if isinstance(settings, _FirstRawReading) else REVISION
