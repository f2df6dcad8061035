"""Reading the texts of --like and --exclude, and drawing a sample of a corpus's documents."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import draws
from corpusmill._base.redaction import redacted_url
from corpusmill._base.units import excerpt, first_few
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.measures.words import Passage, passages_of
from corpusmill._read import fields, formats, tagged, token_lists, word_columns
from corpusmill._read.passed_over import reasons_to_pass_over
from corpusmill._read.records import without_surrogates
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Source, find_sources, inputs_of
from corpusmill._read.tables import Record, Table, read_records
from corpusmill._read.word_lines import by_lines
from corpusmill._store.documents import Documents
from corpusmill._store.table import DocumentTable

_PIECE = re.compile(r".{1,20000}(?:\s|$)|.{20000}", re.DOTALL)  # The reference holds one at a time.


class Text(NamedTuple):
    text: str
    file: str
    line: int
    has_own_lines: bool = False  # A line break in the text is one in the file.


def sources_of(argument: str, settings: ReadSettings) -> tuple[list[Source], list[str]]:
    """Return the sources to read, and the paths of those that are passed over."""
    # Listed as plain text, no file of a folder is passed over for its suffix.
    sources = find_sources(inputs_of(argument), by_lines(settings)).sources
    paths = [source.path for source in sources if not word_columns.SUFFIX.search(source.path)]
    unread = reasons_to_pass_over(paths, settings) if sources[1:] else {}
    return [source for source in sources if source.path not in unread], list(unread)


def read_texts(argument: str, settings: ReadSettings, console: Console) -> list[Text]:
    """Read the prose of anything that `eval` or `finetune` reads, from all fields that hold any."""

    def whole(source: Source, settings: ReadSettings) -> list[list[Record]]:
        return [read_records([source], settings, argument, console)]

    sources, unread = sources_of(argument, settings)
    if unread:
        console.say(f"{argument}: {first_few([os.path.basename(p) for p in unread])} not read.")
    texts = [text for s in sources for part in texts_in(s, settings, whole) for text in part]
    if not any(text.text.strip() for text in texts):
        raise no_text_error(argument)
    return texts


def no_text_error(argument: str) -> CorpusmillError:
    name = redacted_url(argument)
    return CorpusmillError(f"{name} holds no text. Check that it is the right file.")


def tell_of_first(argument: str, texts: list[Text], console: Console) -> None:
    """A file that is misread drops nothing, which would look as if nothing had leaked."""
    filled = [text for text in texts if text.text.strip()]
    first = min((text for text in filled if text.file == filled[0].file), key=lambda x: x.line)
    line = first.text.strip().partition("\n")[0] if first.has_own_lines else first.text
    console.say(f"--exclude {redacted_url(argument)}: the first text is read as {excerpt(line)}.")


def texts_in(
    source: Source,
    settings: ReadSettings,
    read: Callable[[Source, ReadSettings], Iterable[list[Record]]],
) -> Iterator[list[Text]]:
    """Yield the texts of each list of records that `read` gives."""
    format = formats.expected_format(source.path, settings.format)
    name = format.name if format else ""
    form = tagged.form_of(source, settings)
    if form in ("lines", "rows"):
        for lines in read(source, tagged.settings_for(form, settings)):
            found = tagged.columns_of(lines, form).running_texts()
            yield [Text(text, first.file.name, first.number) for text, first in found]
        # Plain text can look like columns by chance.
        if name != "txt" or word_columns.SUFFIX.search(source.path):
            return
    lists: dict[str, token_lists.TokenLists | None] = {}  # A file's first records decide this.
    for records in read(source, settings):
        for table in Table(records).by_file():
            if table.file.name not in lists:
                lists[table.file.name] = token_lists.find_lists(table)
            joined = _with_words_joined(table, lists[table.file.name])
            yield list(_prose_of(joined, has_own_lines=name == "txt"))


def _with_words_joined(table: Table, lists: token_lists.TokenLists | None) -> Table:
    """Make a sentence of each list of words, and leave out the lists of its tags."""
    if not lists:
        return table
    records = []
    for record in table.records:
        values = {name: x for name, x in fields.leaves(record.values) if name not in lists.others}
        values[lists.words] = " ".join(token_lists.items_of(values.get(lists.words)))
        records.append(record._replace(values=values))
    return Table(records)


def _strings(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string with the path of its field. A list of words is one string."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(item, f"{path}.{name}")
    elif isinstance(value, list):
        if fields.normalize(path[1:]) in ("tokens", "words") and all(type(x) is str for x in value):
            value = [" ".join(value)]
        for item in value:
            yield from _strings(item, path)


def _prose_of(table: Table, has_own_lines: bool) -> Iterator[Text]:
    """Labels, ids and addresses are left out, unless a file has nothing else."""
    by_field = defaultdict(list)
    file = table.file.name
    for record in table.records:
        for path, text in _strings(record.as_shown):
            by_field[path].append(
                Text(without_surrogates(text), file, record.number, has_own_lines)
            )
    prose = [path for path, found in by_field.items() if _is_prose([x.text for x in found])]
    for path in prose or by_field:
        yield from by_field[path]
        # The name may be the text of the first row.
        if table.lacks_header([path[1:]]) or len(path.split()) > 2:
            yield by_field[path][0]._replace(text=path[1:], line=1)


def _is_prose(values: list[str]) -> bool:
    # A sentence of Chinese has no spaces, and may be short.
    return fields.is_prose(values) or sum(v.endswith(("。", "？", "！")) for v in values) * 4 > len(
        values
    )


def tokenized(texts: list[str], attributes: Attributes) -> Iterator[tuple[Passage, Ints]]:
    """Give texts the ids that they would have in the corpus, so that both lose the same.

    Yield passages, with the number of the text that each of their documents is a part of.
    """
    pieces = [(n, piece) for n, text in enumerate(texts) for piece in _PIECE.findall(text)]
    ids, lengths = attributes.reference.encode([piece.encode() for _, piece in pieces])
    owners = np.array([number for number, _ in pieces], np.int64)[lengths > 0]
    for passage in passages_of(attributes.table, ids, offsets(lengths[lengths > 0])):
        own, owners = owners[: len(passage)], owners[len(passage) :]
        yield from ((section, own) for section in passage.sections())


def draw_documents(corpus: Documents, count: int, purpose: str) -> DocumentTable:
    """Draw documents at random, in the same way whatever the chunks."""
    numbers = np.arange(min(count, len(corpus)))
    if len(corpus) > count:  # One comes from each of `count` equal stretches of the corpus.
        borders = np.arange(count + 1) * len(corpus) // count
        steps = draws(count, purpose) % np.diff(borders).astype(np.uint64)
        numbers = borders[:-1] + steps.astype(np.int64)
    table = corpus.table_around(numbers)
    return table.pick(np.isin(table.numbers, numbers))


def read_ends_and_middles(corpus: Documents, table: DocumentTable, most: int) -> list[NDArray[Any]]:
    """Read each document's ids, or so many from its start, its middle and its end together."""
    ends = np.minimum(table.lengths, most) // 4
    heads = corpus.gather(table.starts, ends)
    inner = replace(table, starts=table.starts + ends, lengths=table.lengths - 2 * ends)
    tails = corpus.gather(inner.starts + inner.lengths, ends)
    middles = read_middles(corpus, inner, most // 2 + 3)
    return list(map(np.concatenate, zip(heads, middles, tails, strict=True)))


def read_middles(corpus: Documents, table: DocumentTable, most: int) -> list[NDArray[Any]]:
    """Read each document's ids, or so many from its middle."""
    lengths = np.minimum(table.lengths, most)
    return corpus.gather(table.starts + (table.lengths - lengths) // 2, lengths)
