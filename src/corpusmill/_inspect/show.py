"""`show`: the account, the warnings and some rows, for a terminal or a notebook."""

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
from corpusmill._rows.source import PackedRow
from corpusmill._store.documents import Documents
from corpusmill._tokenize.texts import TokenTexts

_TRAINED, _UNTRAINED = "green underline", "dim"
_PLACES_NAMED = 3


def show(documents: Documents, options: ShowOptions, quiet: bool) -> dict[str, Any]:
    settings, rows = options.show, RowDataset(documents, options.rows, options.examples)
    if settings.rows and len(rows) and not -len(rows) <= settings.row < len(rows):
        raise CorpusmillError(f"There is no row {settings.row}. Give --row 0 to {len(rows) - 1}.")
    layout = {name: getattr(rows.settings, name) for name in ("seq_len", "objective", "packing")}
    result = corpus_facts(documents) | layout
    result |= {"account": rows.account, "warnings": warnings_for(rows)}
    first = settings.row % max(len(rows), 1)
    numbers = range(first, min(first + settings.rows, len(rows)))
    result["rows"] = [
        {"row": number}
        | {k: v if isinstance(v, list) else v.tolist() for k, v in rows[number].items()}
        for number in numbers
    ]
    if not quiet:
        forced = {"always": True, "never": False}.get(settings.color)
        screen = rich.console.Console(force_terminal=forced, soft_wrap=True, highlight=False)
        has_colour = bool(screen.color_system) and not screen.no_color
        for line in (*_account(result, documents), *_rows(rows, numbers, has_colour)):
            screen.print(line)
    return result


def _line(title: str, text: str, style: str = "bold") -> Text:
    return Text.assemble((f"{title:<12}", style), printable(text))


def _account(facts: dict[str, Any], documents: Documents) -> Iterator[Text]:
    account, skipped = facts["account"], facts["skipped"]
    yield _line("Corpus", f"{documents.folder}, tokenized with {facts['tokenizer']}")
    yield _line("Records", f"{facts['records']:,} read, {facts['documents']:,} stored")
    if skipped:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
        yield _line("Skipped", f"{counts} (listed in {display_path(documents.folder.skipped)})")
    density = f", {facts['bytes_per_token']} bytes each" if facts["bytes_per_token"] else ""
    yield _line("Tokens", f"{facts['tokens']:,}{density}")
    if facts["fields"]:
        yield _line("Fields", first_few(facts["fields"], 12))
    packing = "a pair in each" if facts["pairs"] else f"packing {facts['packing']}"
    yield _line(
        "Rows",
        f"{account['rows']:,} of {facts['seq_len']:,} tokens, {facts['objective']}, {packing}",
    )
    cut = account["cut"]
    lost = f"{cut['tokens']:,} tokens from {plural(cut['items'], 'document')}"
    lost += f", {account['cut_targets']:,} of them targets"
    yield _line("Cut", lost if cut["items"] else "nothing")
    for reason, count in account["left_out"].items():
        noun, why = LEFT_OUT[reason]
        yield _line(
            "Left out", f"{plural(count['items'], noun)}, {count['tokens']:,} tokens: {why}"
        )
    positions = max(account["in_rows"] + account["added"] + account["padding"], 1)
    yield _line(
        "Padding", f"{account['padding']:,} positions ({account['padding'] / positions:.1%})"
    )
    targets = (
        f"{account['targets']:,} tokens ({account['targets'] / positions:.1%} of all positions)"
    )
    yield _line(
        "Trained on", f"masks drawn from {targets}" if facts["objective"] == "mlm" else targets
    )
    for warning in facts["warnings"].values():
        yield _line("Warning", warning, "bold yellow")


def _rows(rows: RowDataset, numbers: range, has_colour: bool) -> Iterator[Text]:
    if not numbers:
        return
    texts = TokenTexts(rows.documents.load_tokenizer().with_tokens(rows.added_tokens))
    key = ("trained on", _TRAINED) if has_colour else ("«trained on»", "")
    yield Text.assemble("\n", key, ", ", ("only read", _UNTRAINED))
    for number in numbers:
        sequences = rows.pack(number)
        for side, laid in zip(SIDES if len(sequences) > 1 else [""], sequences, strict=True):
            yield Text(
                f"\nRow {number} {side}".rstrip() + f": {_sources(laid, rows.documents)}", "bold"
            )
            yield _text(laid, rows.label([laid], "row", number), texts, has_colour)


def _sources(laid: PackedRow, documents: Documents) -> str:
    places = [documents.source(piece.document) for piece in laid.pieces[:_PLACES_NAMED]]
    names = [f"{display_path(file)}, {unit} {number}" for file, unit, number in places]
    more = len(laid.pieces) - len(names)
    return printable("; ".join(names)) + f" and {more:,} more" * bool(more)


def _text(laid: PackedRow, row: Row, texts: TokenTexts, has_colour: bool) -> Text:
    out, labels = Text(), row["labels"].tolist()
    for _, start, stop, _ in laid.pieces:
        words = dict(enumerate(texts.texts(row["input_ids"][start:stop].tolist()), start=start))
        for at, word in words.items():
            if labels[at] not in (IGNORED, row["input_ids"][at]):  # it was masked or replaced
                words[at] = f"{word}→{texts.texts([labels[at]])[0].strip()}"
        for image in laid.images:
            if start <= image.start < stop:
                words |= dict.fromkeys(range(image.start, image.stop), "")
                words[image.start] = f"[{image.path}: {image.stop - image.start} positions]"
        for is_trained, run in groupby(words, lambda at: labels[at] != IGNORED):
            text = printable("".join(words[at] for at in run)).replace("\n", "↵\n")
            if is_trained and not has_colour:
                out.append(f"«{text}»")
            else:
                out.append(text, _TRAINED if is_trained else _UNTRAINED)
        out.append("" if out.plain.endswith("\n") else "\n")
    padding = len(labels) - int(row["attention_mask"].sum())
    out.append(f"[padding: {padding:,}]" * bool(padding), _UNTRAINED)
    out.rstrip()
    return out
