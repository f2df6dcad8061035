"""Reading a small table into memory, as minimal pairs and labelled examples are read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.redaction import redacted_url
from corpusmill._base.units import MB, first_few, format_size
from corpusmill._read import fields, formats, records
from corpusmill._read.blocks import KIND, NUMBER, InputFile, WantedFields
from corpusmill._read.reader import SourceReader
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Source, find_sources, inputs_of

MAX_TABLE_SIZE = 200 * MB  # Python's objects take several times as much.


class Record(NamedTuple):
    """A record with all its fields, and its place."""

    values: Any
    file: InputFile
    number: int

    @property
    def names(self) -> list[str]:
        return [name for name, _ in fields.leaves(self.values)]

    def error(self, message: str) -> CorpusmillError:
        return self.file.error(message, self.number)

    def field(self, key: str) -> Any:
        with _at(self.file, self.number):
            return records.field(self.values, key)

    def text(self, key: str) -> str:
        with _at(self.file, self.number):
            return records.without_surrogates(records.as_text(self.field(key), key))


@contextmanager
def _at(file: InputFile, number: int) -> Iterator[None]:
    try:
        yield
    except records.BadRecordError as bad:
        raise file.error(f"{bad.detail}.", number) from None


def read_table(argument: str, settings: ReadSettings, console: Console) -> list[Record]:
    """Read all the records of a file, a folder, a pattern or a URL. A bad one is an error."""
    found = find_sources(inputs_of(argument), settings)
    argument = redacted_url(argument)
    # A paper or a page beside a table holds none of its rows.
    sources = [s for s in found.sources if not _is_document(s, settings)] or found.sources
    unread = {source.path for source in found.sources} - {source.path for source in sources}
    if paths := [*(path for path, _ in found.passed_over), *sorted(unread)]:
        names = [path.rpartition("/")[2] for path in paths]
        console.say(f"{argument}: {first_few(names)} not read.")
    table = read_records(sources, settings, argument)
    if not table:
        raise CorpusmillError(
            f"{argument} holds no record. Check that it is the right file. If its only row is no "
            "header, give --no-header."
        )
    return table


def _is_document(source: Source, settings: ReadSettings) -> bool:
    format = formats.FORMATS.get(settings.format) or formats.format_by_name(source.path)
    return bool(format and format.is_raw and not format.has_user_fields)


def read_records(sources: list[Source], settings: ReadSettings, argument: str) -> list[Record]:
    table, size = [], 0
    for source in sources:
        for block in SourceReader(source, settings, WantedFields(whole=True), notes=[]):
            size += len(block.data)
            if size > MAX_TABLE_SIZE:
                raise CorpusmillError(
                    f"{redacted_url(argument)} holds over {format_size(MAX_TABLE_SIZE)} of "
                    "records, and they are kept in memory. Give a part of them."
                )
            numbers_and_kinds = block.table[:, [NUMBER, KIND]].tolist()
            for data, (number, kind) in zip(block.records(), numbers_and_kinds, strict=True):
                with _at(block.file, number), suppress(records.LeftOutError):
                    table.append(Record(records.parse_record(data, kind), block.file, number))
    return table


def find_columns(names: Sequence[str], choices: Sequence[Sequence[str]]) -> list[str] | None:
    """Return the first of these sets of usual names that a table has, as the table spells them."""
    for choice in choices:
        found = [name for key in choice if (name := fields.match(names, key)) is not None]
        if len(found) == len(choice):
            return found
    return None
