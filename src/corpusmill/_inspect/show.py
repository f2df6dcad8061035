"""`show`: a corpus's account, its warnings and some of its rows, for a terminal or a notebook."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import rich.console
from rich.text import Text

from corpusmill._base.console import printable
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.units import first_few, plural
from corpusmill._inspect.settings import ShowOptions
from corpusmill._inspect.summary import corpus_facts, warnings_for
from corpusmill._rows.account import LEFT_OUT
from corpusmill._rows.dataset import SIDES, Row, RowDataset
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.source import PackedRow, Placement
from corpusmill._store.documents import Documents
from corpusmill._store.lines import sources_of
from corpusmill._store.manifest import describe_sample
from corpusmill._tokenize.texts import TokenTexts

_TRAINED_STYLE = "green underline"
_UNTRAINED_STYLE = "dim"
_MAX_ORIGINS = 3  # A row's heading says where this many of its pieces came from.


def show(documents: Documents, options: ShowOptions, quiet: bool) -> dict[str, Any]:
    """Print the report unless `quiet` is set, and return it as `--json` prints it."""
    settings = options.show
    rows = RowDataset(documents, options.rows, options.per_document)
    if settings.rows and len(rows) and not -len(rows) <= settings.row < len(rows):
        raise CorpusmillError(f"There is no row {settings.row}. Give --row 0 to {len(rows) - 1}.")
    first = settings.row % max(len(rows), 1)
    numbers = range(first, min(first + settings.rows, len(rows)))
    report = corpus_facts(documents) | {
        "seq_len": rows.settings.seq_len,
        "objective": rows.settings.objective,
        "packing": rows.settings.packing,
        "account": rows.account,
        "warnings": warnings_for(rows),
        "rows": [{"row": number} | _as_lists(rows[number]) for number in numbers],
    }
    if not quiet:
        force_terminal = {"always": True, "never": False}.get(settings.color)
        screen = rich.console.Console(
            force_terminal=force_terminal, soft_wrap=True, highlight=False
        )
        has_colour = bool(screen.color_system) and not screen.no_color
        for line in (*_report_lines(report, documents), *_row_lines(rows, numbers, has_colour)):
            screen.print(line)
    return report


def _as_lists(row: Row) -> dict[str, Any]:
    return {
        name: values if isinstance(values, list) else values.tolist()
        for name, values in row.items()
    }


def _line(title: str, text: str, style: str = "bold") -> Text:
    return Text.assemble((f"{title:<12}", style), printable(text))


def _report_lines(report: dict[str, Any], documents: Documents) -> Iterator[Text]:
    yield _line("Corpus", f"{documents.folder}, tokenized with {report['tokenizer']}")
    yield _line("Records", f"{report['records']:,} read, {report['documents']:,} stored")
    if "sample" in report:
        yield _line("Sample", describe_sample(**report["sample"]))
    if report["skipped"]:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in report["skipped"].items())
        listed_in = display_path(documents.corpus_folder.skipped)
        yield _line("Skipped", f"{counts} (listed in {listed_in})")
    if "dropped" in report:
        yield _line("Selection", f"of {documents.corpus_folder}, by {report['curation']}")
        counts = ", ".join(f"{count:,} {reason}" for reason, count in report["dropped"].items())
        yield _line("Dropped", counts or "nothing")
    tokens = f"{report['tokens']:,}"
    if report["bytes_per_token"]:
        tokens += f", {report['bytes_per_token']} bytes each"
    yield _line("Tokens", tokens)
    if report["fields"]:
        yield _line("Fields", first_few(report["fields"], 12))
    size = f"{report['account']['rows']:,} of {report['seq_len']:,} tokens"
    packing = "a pair in each" if report["pairs"] else f"packing {report['packing']}"
    yield _line("Rows", f"{size}, {report['objective']}, {packing}")
    yield from _account_lines(report["account"], is_masked=report["objective"] == "mlm")
    for warning in report["warnings"].values():
        yield _line("Warning", warning, "bold yellow")


def _account_lines(account: dict[str, Any], is_masked: bool) -> Iterator[Text]:
    cut = account["cut"]
    if cut["items"]:
        lost = f"{cut['tokens']:,} tokens from {plural(cut['items'], 'document')}"
        yield _line("Cut", f"{lost}, {account['cut_targets']:,} of them targets")
    else:
        yield _line("Cut", "nothing")
    for reason, count in account["left_out"].items():
        noun, wording = LEFT_OUT[reason]
        items = plural(count["items"], noun)
        yield _line("Left out", f"{items}, {count['tokens']:,} tokens: {wording}")
    padding, targets = account["padding"], account["targets"]
    positions = max(account["in_rows"] + account["added"] + padding, 1)
    yield _line("Padding", f"{padding:,} positions ({padding / positions:.1%})")
    trained = f"{targets:,} tokens ({targets / positions:.1%} of all positions)"
    yield _line("Trained on", f"masks drawn from {trained}" if is_masked else trained)


def _row_lines(rows: RowDataset, numbers: range, has_colour: bool) -> Iterator[Text]:
    """Yield a legend, and then a heading and the text for each sequence of the given rows."""
    if not numbers:
        return
    texts = TokenTexts(rows.documents.load_tokenizer().with_tokens(rows.added_tokens))
    trained = ("trained on", _TRAINED_STYLE) if has_colour else ("«trained on»", "")
    yield Text.assemble("\n", trained, ", ", ("only read", _UNTRAINED_STYLE))
    for number in numbers:
        sequences = rows.pack(number)
        for index, packed in enumerate(sequences):
            title = f"Row {number} {SIDES[index]}" if len(sequences) > 1 else f"Row {number}"
            yield Text(f"\n{title}: {_origins(packed, rows.documents, texts)}", "bold")
            yield _row_text(packed, rows.label([packed], "row", number), texts, has_colour)


def _origins(packed: PackedRow, documents: Documents, texts: TokenTexts) -> str:
    origins = [
        sources_of(documents, texts, document, packed.places[start:stop])[0].name
        for document, start, stop, _ in packed.pieces[:_MAX_ORIGINS]
    ]
    text = "; ".join(origins)
    more = len(packed.pieces) - len(origins)
    return printable(f"{text} and {more:,} more" if more else text)


def _row_text(packed: PackedRow, row: Row, texts: TokenTexts, has_colour: bool) -> Text:
    """Write a row with each piece on a new line, and the tokens that are trained on marked."""
    out, labels = Text(), row["labels"].tolist()
    for piece in packed.pieces:
        words = _token_texts(piece, packed.images, row, texts)
        for is_trained, run in groupby(words, lambda position: labels[position] != IGNORED):
            text = printable("".join(words[position] for position in run)).replace("\n", "↵\n")
            if is_trained and not has_colour:
                out.append(f"«{text}»")
            else:
                out.append(text, _TRAINED_STYLE if is_trained else _UNTRAINED_STYLE)
        if not out.plain.endswith("\n"):
            out.append("\n")
    padding = len(labels) - int(row["attention_mask"].sum())
    if padding:
        out.append(f"[padding: {padding:,}]", _UNTRAINED_STYLE)
    out.rstrip()
    return out


def _token_texts(
    piece: Placement, images: list[Placement], row: Row, texts: TokenTexts
) -> dict[int, str]:
    """Return the text to show at each position of a piece."""
    ids = row["input_ids"][piece.start : piece.stop].tolist()
    words = dict(enumerate(texts.texts(ids), start=piece.start))
    for position, word in words.items():
        label = int(row["labels"][position])
        if label not in (IGNORED, row["input_ids"][position]):  # It was masked or replaced.
            words[position] = f"{word}→{texts.texts([label])[0].strip()}"
    for image in images:
        if piece.start <= image.start < piece.stop:
            words |= dict.fromkeys(range(image.start, image.stop), "")
            words[image.start] = f"[{image.path}: {image.stop - image.start} positions]"
    return words
