"""The view of a corpus: its rows under a layout that the page chooses, its summary, and search."""

import threading
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import offsets
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.settings import changed, parse
from corpusmill._base.units import plural
from corpusmill._inspect.summary import corpus_facts, warnings_for
from corpusmill._rows.account import LEFT_OUT
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.layout import with_usual_choices
from corpusmill._rows.settings import DocumentSettings, RowOptions, RowSettings
from corpusmill._store.documents import Documents
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._view.figures import histogram, percentage, settings_table
from corpusmill._view.search import Hit, searcher_of
from corpusmill._view.sequences import sequences_of, source_of
from corpusmill._view.server import Query, read_image

# The page has controls for these row settings.
LAYOUT_SETTINGS = ("seq_len", "objective", "packing")
_MAX_SEQ_LEN = 1 << 17
_MAX_SKIPS_LISTED = 200
_DOCUMENTS_PER_READ = 4096
_SEARCH_TOKENS_PER_READ = 1 << 21
_HISTOGRAM_READS = 50  # They are spread evenly over a large corpus.


class CorpusView:
    """Answers the page's requests about a corpus. Its public methods are the server's routes."""

    def __init__(
        self,
        documents: Documents,
        settings: RowSettings,
        per_document: DocumentSettings,
        image_dir: str | None = None,
        needs_target: bool = False,
    ) -> None:
        self._documents = documents
        self._settings = settings
        self._per_document = per_document
        self._image_dir = image_dir or documents.manifest.image_dir
        self._needs_target = needs_target
        self._lock = threading.Lock()
        self._cached_rows = lru_cache(16)(self._make_rows)
        self._cached_warnings = lru_cache(16)(warnings_for)
        self.token_texts = lru_cache(4)(self._make_texts)

    def _make_rows(self, *layout: str | None) -> RowDataset:
        given = {name: value or None for name, value in zip(LAYOUT_SETTINGS, layout, strict=True)}
        options = parse(RowOptions, given)
        settings = changed(self._settings, **options.given_in(options.rows))
        if settings.seq_len > _MAX_SEQ_LEN:
            raise CorpusmillError(f"The page draws rows of up to {_MAX_SEQ_LEN:,} tokens.")
        return RowDataset(self._documents, settings, self._per_document, self._needs_target)

    def _make_texts(self, added_tokens: tuple[str, ...]) -> TokenTexts:
        tokenizer = self._documents.load_tokenizer()
        return TokenTexts(tokenizer.with_tokens(added_tokens) if added_tokens else tokenizer)

    def _rows(self, query: Query) -> RowDataset:
        with self._lock:  # The page sends several requests at once, and they share one plan.
            return self._cached_rows(*map(query.get, LAYOUT_SETTINGS))

    def about(self, query: Query) -> dict[str, Any]:
        """Return the default layout, and the packings and objectives that the corpus rules out."""
        settings = with_usual_choices(self._documents, self._settings)
        holds = self._documents.holds
        unfit = []
        if holds["pairs"]:
            unfit += ["concat", "best-fit"]
        if holds["examples"]:
            unfit.append("fim")
        if holds["pairs"] or "mask" not in self._documents.tokenizer.roles:
            unfit.append("mlm")
        return {
            "kind": "corpus",
            "name": str(self._documents.folder),
            "layout": {name: getattr(settings, name) for name in LAYOUT_SETTINGS},
            "unfit": unfit,
        }

    def row(self, query: Query) -> dict[str, Any]:
        rows = self._rows(query)
        number = query.number("row", len(rows))
        texts = self.token_texts(rows.added_tokens)
        sequences = sequences_of(rows, rows.pack(number), texts, "row", number)
        return {"row": number, "rows": len(rows), "sequences": sequences}

    def image(self, query: Query) -> tuple[str, bytes]:
        images = self.row(query)["sequences"][0].images
        return read_image(self._image_dir, images[query.number("image", len(images))].name)

    def warnings(self, query: Query) -> list[str]:
        return list(self._cached_warnings(self._rows(query)).values())

    def summary(self, query: Query) -> dict[str, Any]:
        facts, rows = corpus_facts(self._documents), self._rows(query)
        records = [("Stored", "", facts["documents"])]
        records += [("Skipped", reason, count) for reason, count in facts["skipped"].items()]
        records += [("Dropped", why, count) for why, count in facts.get("dropped", {}).items()]
        return {
            "tiles": _tiles(facts, rows),
            "histogram": self._histogram,
            "accounts": [("Records", records), ("Tokens", _token_account(facts, rows))],
            "tables": [self._skipped_table(), self._origin_table(facts)],
        }

    @cached_property
    def _histogram(self) -> dict[str, Any]:
        count = len(self._documents)
        lengths = [
            self._documents.table(first, min(first + _DOCUMENTS_PER_READ, count)).lengths
            for first in range(0, count, max(_DOCUMENTS_PER_READ, count // _HISTOGRAM_READS))
        ]
        return histogram(np.concatenate(lengths), "document", count)

    def _skipped_table(self) -> dict[str, Any]:
        rows = [
            (f"{display_path(file)}, {unit} {number:,}", skip.reason, skip.detail)
            for skip, (file, unit, number) in islice(self._documents.skips(), _MAX_SKIPS_LISTED)
        ]
        title = "Skipped records"
        if len(rows) == _MAX_SKIPS_LISTED:
            title += f", the first {_MAX_SKIPS_LISTED}"
        return {"title": title, "rows": rows}

    def _origin_table(self, facts: dict[str, Any]) -> dict[str, Any]:
        manifest = self._documents.manifest
        origin = {
            "inputs": ", ".join(map(display_path, manifest.arguments[:20])),
            "fingerprint": facts["fingerprint"],
            "fields": ", ".join(facts["fields"]) or None,
        }
        for name, value in manifest.shaping.items():
            if name not in ("framing", "marks", "chat_template"):
                origin[name] = value
        return {"title": "How it was made", "rows": settings_table(origin)}

    def search(self, query: Query) -> dict[str, Any]:
        """Search the documents from the number `from` on, and say where the next request starts."""
        count, rows = len(self._documents), self._rows(query)
        hits, next_document = searcher_of(self.token_texts(())).search(
            query.get("text", ""), self._read_documents, query.number("from", count), count
        )
        results = [
            hit._asdict() | {"source": source_of(rows, hit.item), "target": self._locate(hit, rows)}
            for hit in hits
        ]
        return {"hits": results, "next": next_document, "of": count}

    def _read_documents(self, first: int) -> tuple[NDArray[Any], NDArray[np.int64]]:
        table = self._documents.table(first, min(first + _DOCUMENTS_PER_READ, len(self._documents)))
        count = max(1, int(np.searchsorted(np.cumsum(table.lengths), _SEARCH_TOKENS_PER_READ)))
        ids = np.concatenate(self._documents.gather(table.starts[:count], table.lengths[:count]))
        return ids, offsets(table.lengths[:count])

    def _locate(self, hit: Hit, rows: RowDataset) -> dict[str, int] | None:
        """Return where a hit lies in the rows, or None if it was truncated or left out."""
        corpus_offset = int(self._documents.table(hit.item, hit.item + 1).starts[0]) + hit.token
        packed_row = rows.source.plan.row_of(hit.item, corpus_offset)
        if packed_row is None:
            return None
        row, side = divmod(packed_row, rows.sequences)
        token = int(np.argmax(rows.pack(row)[side].places == corpus_offset))
        return {"row": row, "side": side, "token": token}


def _tiles(facts: dict[str, Any], rows: RowDataset) -> list[tuple[str, str, str]]:
    """Return the title, the value and the detail of each headline figure."""
    account, settings = rows.account, rows.settings
    positions = account["in_rows"] + account["added"] + account["padding"]
    targets_title = "Open to masking" if rows.masker else "Trained on"
    layout = f"of {settings.seq_len:,}, {settings.objective}, {settings.packing}"
    padding = account["padding"]
    return [
        ("Documents", f"{facts['documents']:,}", f"of {plural(facts['records'], 'record')} read"),
        ("Tokens", f"{facts['tokens']:,}", f"vocabulary {facts['vocab_size']:,}"),
        ("Bytes per token", str(facts["bytes_per_token"] or "–"), facts["tokenizer"]),
        ("Rows", f"{len(rows):,}", layout),
        (targets_title, percentage(account["targets"], positions), "of all positions"),
        ("Padding", percentage(padding, positions), plural(padding, "position")),
    ]


def _token_account(facts: dict[str, Any], rows: RowDataset) -> list[tuple[str, str, int]]:
    """Return what became of the corpus's tokens, why, and of how many."""
    account = rows.account
    lines = [("In rows", "", account["in_rows"])]
    truncated = account["cut"]
    if truncated["items"]:
        lines.append(("Cut", f"from {plural(truncated['items'], 'document')}", truncated["tokens"]))
    for reason, count in account["left_out"].items():
        noun, why = LEFT_OUT[reason]
        lines.append(("Left out", f"{plural(count['items'], noun)}: {why}", count["tokens"]))
    if held_out := facts["tokens"] - account["stored"]:
        lines.append(("Held out", f"not in the split {rows.settings.split}", held_out))
    return lines
