"""Reading a small table into memory, and finding its columns by their roles.

Every command that takes a table reads it here: prompts, minimal pairs, labelled examples, and the
samples and test sets of `curate`. To let one know another name for a column, add it to its role.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from typing import Any, NamedTuple

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.redaction import redacted_url
from corpusmill._base.units import MB, first_few, format_size, plural
from corpusmill._read import fields, formats, records
from corpusmill._read.blocks import KIND, NUMBER, InputFile, RecordBlock, WantedFields
from corpusmill._read.examples import QUESTIONS
from corpusmill._read.headers import MOST_ROWS_OF_NOTES, Column, holds_values
from corpusmill._read.questions import mean_length
from corpusmill._read.reader import SourceReader
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Source, find_sources, inputs_of

MAX_TABLE_SIZE = 200 * MB  # Python's objects take several times as much.
SAMPLE_RECORDS = 200  # A record that lacks a field must not decide the columns.

_WANTED = WantedFields(whole=True, is_table=True)
_SHEET_SAMPLE = 20


class Role(NamedTuple):
    """What one column, or two together, hold."""

    what: str
    option: str  # The user names the column with this.
    usual_names: Sequence[Sequence[str]]  # Each choice has a name for each column. The first wins.


def _each(*names: str) -> list[tuple[str]]:
    return [(name,) for name in names]


PROMPT = Role(
    "the prompt", "--text-key", _each("prompt", *QUESTIONS, "instruction", *fields.USUAL_TEXT_NAMES)
)
LABEL = Role(
    "the label",
    "--label-key",
    _each(
        "label_text",  # A table that has this has numbers under `label`.
        *("label", "labels", "gold_label", "category", "class", "intent", "sentiment", "topic"),
        *("target", "etiket", "kategori", "sınıf"),
    ),
)
TWO_TEXTS = Role(
    "the text",
    "--text-key, or two",
    (
        ("text", "text_pair"),
        ("text1", "text2"),
        ("text_a", "text_b"),
        ("sentence1", "sentence2"),
        ("question1", "question2"),
        ("premise", "hypothesis"),
        ("question", "sentence"),
    ),
)
GOOD_AND_BAD = Role(
    "a minimal pair",
    "",
    (
        ("sentence_good", "sentence_bad"),  # BLiMP has these,
        ("good_sentence", "bad_sentence"),  # and TurBLiMP these.
        ("good", "bad"),
        ("grammatical", "ungrammatical"),
        ("acceptable", "unacceptable"),
        ("correct", "incorrect"),
        ("correct", "wrong"),
        ("right", "wrong"),
        ("doğru", "yanlış"),
    ),
)
WORDS = Role(
    "the words",
    "--text-key",
    _each("tokens", "words", "token", "word", "form", "text", "kelime", "sözcük"),
)
TAGS = Role(
    "the tags",
    "--label-key",
    _each(
        *("ner_tags", "ner_tag", "ner", "tags", "tag", "labels", "label", "entity", "etiket"),
        *("upos", "pos_tags", "pos"),
    ),
)
PHENOMENON = Role("the phenomenon", "", _each("phenomenon", "linguistics_term", "UID"))
PARADIGM = Role("the paradigm", "", _each("UID"))


class Record(NamedTuple):
    """A record with all its fields, and its place."""

    values: Any
    file: InputFile
    number: int

    @property
    def as_shown(self) -> Any:
        """The fields to write back, in which a sheet's 6100 and 0.25 may be 06100 and 25%."""
        shown = self.file.shown.get(self.number)
        return self.values | shown if shown else self.values

    def error(self, message: str) -> CorpusmillError:
        return self.file.error(message, self.number)

    def field(self, key: str) -> Any:
        with _at(self.file, self.number):
            return records.field(self.values, key)

    def text(self, key: str) -> str:
        """A sheet's cell gives what it shows, or nothing if that is an error."""
        if (
            self.file.errors
            and (self.number, fields.match(list(self.values), key)) in self.file.errors
        ):
            return ""
        with _at(self.file, self.number):
            value = records.field(self.as_shown, key)
            return records.without_surrogates(records.as_text(value, key))


@contextmanager
def _at(file: InputFile, number: int) -> Iterator[None]:
    try:
        yield
    except records.BadRecordError as bad:
        raise file.error(f"{bad.detail}.", number) from None


@dataclass(frozen=True)
class Table:
    """Records in memory. The columns are the fields that any of the first `sample_size` has."""

    records: list[Record]
    sample_size: int = 1

    @property
    def file(self) -> InputFile:
        return self.records[0].file

    @cached_property
    def sample(self) -> dict[str, list[Any]]:
        """The first values of each column."""
        values = defaultdict(list)
        for record in self.records[: self.sample_size]:
            for name, value in fields.leaves(record.values):
                values[name].append(value)
        return dict(values)

    @property
    def names(self) -> list[str]:
        return list(self.sample)

    @property
    def listed_names(self) -> str:
        return first_few([name[:60] for name in self.names], 20) or "none"

    def by_file(self) -> list["Table"]:
        groups = groupby(self.records, lambda record: record.file)
        return [Table(list(group), self.sample_size) for _, group in groups]

    def named(self, key: str, option: str) -> str:
        """Return the column that the user has named, or has given the number of."""
        if (name := fields.match(self.names, key)) is not None:
            return name
        if key.isdecimal() and int(key) < len(self.names):
            return self.names[int(key)]
        raise self.file.error(f"{fields.missing_field_message(key, self.names)}, with {option}.")

    def find(self, role: Role, without: Sequence[str] = ()) -> list[str]:
        """Return the columns with the role's usual names, as the table spells them, or none."""
        names = [name for name in self.names if name not in without]
        for choice in role.usual_names:
            found = [name for key in choice if (name := fields.match(names, key)) is not None]
            if len(found) == len(choice):
                return found
        return []

    def column(self, role: Role, without: Sequence[str] = ()) -> str:
        """Return the column with a usual name for the role, or else the only one that is left."""
        found = self.find(role, without) or [name for name in self.names if name not in without]
        if len(found) != 1:
            raise self.not_obvious(role)
        return found[0]

    def not_obvious(self, role: Role) -> CorpusmillError:
        return self.file.error(
            f"it is not obvious which column holds {role.what}. The columns are "
            f"{self.listed_names}. Name one with {role.option}."
        )

    def lacks_header(self, texts: Sequence[str], labels: Sequence[str] = ()) -> bool:
        """Tell whether the names of these columns are really the first record's values."""
        return holds_values(texts, [Column(name, self.sample[name]) for name in labels])


def read_table(
    argument: str,
    settings: ReadSettings,
    console: Console,
    sample_size: int = 1,
    has_columns: Callable[[Table], bool] | None = None,
) -> Table:
    """Read all the records of a file, a folder, a pattern or a URL. A bad one is an error.

    A workbook's sheets of notes are left out. A caller that knows its columns can tell the other
    sheets by `has_columns`.
    """
    found = find_sources(inputs_of(argument), settings)
    argument = redacted_url(argument)
    # A paper or a page beside a table holds none of its rows.
    sources = [s for s in found.sources if not _is_document(s, settings)] or found.sources
    unread = {source.path for source in found.sources} - {source.path for source in sources}
    if paths := [*(path for path, _ in found.passed_over), *sorted(unread)]:
        names = [path.rpartition("/")[2] for path in paths]
        console.say(f"{argument}: {first_few(names)} not read.")
    table = read_records(sources, settings, argument, console)
    if not table:
        raise CorpusmillError(
            f"{argument} holds no record. Check that it is the right file. If its only row is no "
            "header, give --no-header."
        )
    kept = []
    for workbook, files in groupby(Table(table, _SHEET_SAMPLE).by_file(), _workbook_of):
        for sheet in _without_notes(list(files), has_columns, console) if workbook else files:
            kept += sheet.records
    return Table(kept, sample_size)


def _workbook_of(table: Table) -> str:
    file = table.file
    return file.name.removesuffix(f"/{file.sheet}") if file.sheet else ""


def _without_notes(
    sheets: list[Table], has_columns: Callable[[Table], bool] | None, console: Console
) -> list[Table]:
    """Keep the sheets that have the text's column of the one that is most like a table."""
    wanted = list(filter(has_columns, sheets)) if has_columns else []
    main = max(wanted or sheets, key=_likeness_to_a_table)
    text = max(main.names, key=lambda name: mean_length(main.sample[name]))
    kept = []
    for sheet in sheets:
        # Without a header, the names are numbers, and only the width tells the sheets apart.
        is_narrower = sheet.file.settings.no_header and len(sheet.names) < len(main.names)
        is_like_main = not is_narrower and fields.match(sheet.names, text) is not None
        if is_like_main or any(sheet is other for other in wanted):
            kept.append(sheet)
            continue
        rows = plural(len(sheet.records), "row")
        is_larger = len(sheet.names) > 1 and len(sheet.records) > len(main.records)
        if is_larger or len(sheet.records) > MOST_ROWS_OF_NOTES:
            raise sheet.file.error(
                f"its {rows} have other columns ({sheet.listed_names}) than those of the sheet "
                f"{main.file.sheet} ({main.listed_names}). Give it the same header to have it "
                "read, or hide it to leave it out."
            )
        console.say(
            f"{_workbook_of(sheet)}: the sheet {sheet.file.sheet} ({rows}) is not read, as it "
            f"lacks the columns of the sheet {main.file.sheet}."
        )
    return kept


def _likeness_to_a_table(sheet: Table) -> tuple[bool, bool, bool, int]:
    is_long = len(sheet.records) > MOST_ROWS_OF_NOTES
    has_text = any(sheet.find(role) for role in (PROMPT, TWO_TEXTS, GOOD_AND_BAD, WORDS))
    return is_long, len(sheet.names) > 1, has_text, len(sheet.records)


def _is_document(source: Source, settings: ReadSettings) -> bool:
    format = formats.expected_format(source.path, settings.format)
    return bool(format and format.is_raw and not format.has_user_fields)


def read_records(
    sources: list[Source], settings: ReadSettings, argument: str, console: Console
) -> list[Record]:
    """Read the records, and say what the reader of a table has decided, such as its header."""
    blocks = record_blocks(sources, settings, argument, console)
    return [record for block in blocks for record in block]


def record_blocks(
    sources: list[Source], settings: ReadSettings, argument: str, console: Console
) -> Iterator[list[Record]]:
    too_large = CorpusmillError(
        f"{redacted_url(argument)} holds over {format_size(MAX_TABLE_SIZE)} of records, and they "
        "are kept in memory. Give a part of them."
    )
    if sum(source.size for source in sources if _is_plain(source, settings)) > MAX_TABLE_SIZE:
        raise too_large
    size = 0
    for source in sources:
        notes: list[str] = []
        for block in (reader := SourceReader(source, settings, _WANTED, notes)):
            size += len(block.data)
            if size > MAX_TABLE_SIZE:
                raise too_large
            yield list(_records_of(block))
        for x in reader.omitted.values():
            notes.append(f"in {x.member}, {x.detail} ({x.count:,}, from {x.unit} {x.number} on)")
        format = formats.expected_format(source.path, settings.format)
        for note in notes if format and format.has_user_fields else ():
            console.say(f"{display_path(source.path)}: {note}.")


def _is_plain(source: Source, settings: ReadSettings) -> bool:
    """Tell whether a file's size is about that of its records."""
    format = formats.expected_format(source.path, settings.format)
    return bool(format and format.is_text) and not formats.is_compressed(source.path)


def first_records(source: Source, settings: ReadSettings, count: int) -> list[Record]:
    """Look at the start of a file, up to any fault. Whoever reads all of it reports that."""
    found: list[Record] = []
    with suppress(CorpusmillError):
        for block in SourceReader(source, settings, _WANTED, notes=[]):
            for record in islice(_records_of(block), count):
                found.append(record)
            break
    return found


def _records_of(block: RecordBlock) -> Iterator[Record]:
    numbers_and_kinds = block.table[:, [NUMBER, KIND]].tolist()
    for data, (number, kind) in zip(block.records(), numbers_and_kinds, strict=True):
        with _at(block.file, number), suppress(records.LeftOutError):
            yield Record(records.parse_record(data, kind), block.file, number)
