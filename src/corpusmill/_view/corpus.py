"""The view of a corpus: its rows under a layout that the page chooses, its summary, and search."""

import threading
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from corpusmill._base.arrays import offsets
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.files import display_path
from corpusmill._base.settings import non_defaults, parse
from corpusmill._base.units import plural
from corpusmill._inspect.summary import corpus_facts, warnings_for
from corpusmill._rows.account import LEFT_OUT
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.layout import with_usual_choices
from corpusmill._rows.settings import DocumentSettings, RowOptions, RowSettings
from corpusmill._store.documents import Documents
from corpusmill._store.lines import sources_of
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._view.figures import histogram, percentage, settings_table
from corpusmill._view.places import Places
from corpusmill._view.search import Hit, Result, Search, Stretch
from corpusmill._view.sequences import sequences_of
from corpusmill._view.server import Query, read_image

if TYPE_CHECKING:
    from corpusmill._view.curation import CurationView

# The page has controls for these row settings.
LAYOUT_SETTINGS = ("seq_len", "objective", "packing")
_NO_OPTIONS = "usual"
_MAX_SEQ_LEN = 1 << 17
_MAX_SKIPS_LISTED = 200
_MAX_ROWS_OF_HIT = 10
_DOCUMENTS_PER_READ = 4096
_SEARCH_TOKENS_PER_READ = 1 << 21
_HISTOGRAM_READS = 50  # They are spread evenly over a large corpus.


class CorpusView:
    """Answers the page's requests about a corpus. A method that takes a `Query` is a route."""

    def __init__(
        self,
        documents: Documents,
        settings: RowSettings,
        per_document: DocumentSettings,
        image_dir: str | None = None,
        needs_target: bool = False,
        careful_cuts: bool = True,
    ) -> None:
        self._documents = documents
        self._settings = settings
        self._per_document = per_document
        self._image_dir = image_dir or documents.manifest.image_dir
        self._rules = needs_target, careful_cuts
        self._lock = threading.Lock()
        self._cached_rows = lru_cache(16)(self._make_rows)
        self._cached_warnings = lru_cache(16)(warnings_for)
        self.token_texts = lru_cache(4)(self._make_texts)

    def _make_rows(self, others: str | None, *layout: str | None) -> RowDataset:
        """`others` replaces all the options that the page has no controls for."""
        values = non_defaults(self._settings) | non_defaults(self._per_document)
        if others:
            values = {name: values.get(name) for name in LAYOUT_SETTINGS} | _parse_others(others)
        values |= {
            name: value for name, value in zip(LAYOUT_SETTINGS, layout, strict=True) if value
        }
        options = parse(RowOptions, values)
        if options.rows.seq_len > _MAX_SEQ_LEN:
            raise CorpusmillError(f"The page draws rows of up to {_MAX_SEQ_LEN:,} tokens.")
        return RowDataset(self._documents, options.rows, options.per_document, *self._rules)

    def _make_texts(self, added_tokens: tuple[str, ...]) -> TokenTexts:
        tokenizer = self._documents.load_tokenizer()
        return TokenTexts(tokenizer.with_tokens(added_tokens) if added_tokens else tokenizer)

    def rows_for(self, query: Query) -> RowDataset:
        with self._lock:  # The page sends several requests at once, and they share one plan.
            return self._cached_rows(*map(query.get, ("options", *LAYOUT_SETTINGS)))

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
        given = non_defaults(self._settings) | non_defaults(self._per_document)
        others = {name: value for name, value in given.items() if name not in LAYOUT_SETTINGS}
        return {
            "kind": "corpus",
            "pages": ["rows", "summary", "curation", "search"],
            "options": msgspec.json.encode(others).decode() if others else _NO_OPTIONS,
            "name": str(self._documents.folder),
            "layout": {name: getattr(settings, name) for name in LAYOUT_SETTINGS},
            "unfit": unfit,
        }

    def row(self, query: Query) -> dict[str, Any]:
        rows = self.rows_for(query)
        number = query.number("row", len(rows))
        texts = self.token_texts(rows.added_tokens)
        sequences = sequences_of(rows, rows.pack(number), texts, "row", number)
        return {"row": number, "rows": len(rows), "sequences": sequences}

    def image(self, query: Query) -> tuple[str, bytes]:
        images = self.row(query)["sequences"][0].images
        return read_image(self._image_dir, images[query.number("image", len(images))].name)

    def warnings(self, query: Query) -> list[str]:
        return list(self._cached_warnings(self.rows_for(query)).values())

    def summary(self, query: Query) -> dict[str, Any]:
        facts, rows = corpus_facts(self._documents), self.rows_for(query)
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
        return {"title": title, "rows": rows, "is_list": True}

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

    def search(
        self, query: Query, more_about: Callable[[Places, Result], Result] = lambda *_: {}
    ) -> dict[str, Any]:
        """Search the documents from the number `from` on, and say where the next request starts."""
        count, texts = len(self._documents), self.token_texts(())
        search = Search(texts, query)

        def shown(hit: Hit, match: int) -> Result:
            place = self._documents.table(hit.item, hit.item + 1).starts + hit.matches[match, 0]
            source = sources_of(self._documents, texts, hit.item, place)[0].name
            return search.excerpt(hit, match) | {"source": source, "target": None, "others": []}

        def describe(hit: Hit) -> Result:
            try:
                places = Places(self.rows_for(query), hit)
                result = shown(hit, places.best)
                if targets := places.targets(_MAX_ROWS_OF_HIT):
                    result["target"], *result["others"] = targets
                    result["rows"] = len(places.rows)
                else:
                    result["why"] = places.why_in_no_row()
                return result | more_about(places, result)
            except DamagedError:
                return shown(hit, 0) | {"why": "it needs a damaged chunk"}

        read = partial(self._read_documents, search.notes)
        hits, next_document = search.run(read, describe, query.number("from", count), count)
        return {"hits": hits, "next": next_document, "of": count, "notes": search.notes}

    def _read_documents(self, notes: list[str], first: int) -> Stretch:
        """The rest of a damaged chunk is passed over, as if its documents were empty."""
        documents = self._documents
        stop = documents.end_of_chunk(first)
        try:
            table = documents.table(first, min(first + _DOCUMENTS_PER_READ, stop))
            count = max(1, int(np.searchsorted(np.cumsum(table.lengths), _SEARCH_TOKENS_PER_READ)))
            ids = np.concatenate(documents.gather(table.starts[:count], table.lengths[:count]))
        except DamagedError as error:
            notes.append(f"Not searched: {error}")
            return Stretch(np.empty(0), np.zeros(stop - first + 1, np.int64))
        seams, marks = None, table.marks
        if documents.holds["pairs"] and len(marks):
            seams = np.add.reduceat(marks["length"] * (marks["sequence"] == 0), table.first_marks)
        return Stretch(ids, offsets(table.lengths[:count]), seams=seams)

    @cached_property
    def _curation(self) -> "CurationView":
        from corpusmill._view.curation import CurationView

        return CurationView(self._documents)

    def curation(self, query: Query) -> dict[str, Any]:
        return self._curation.curation(query)

    def kept(self, query: Query) -> dict[str, Any]:
        return self._curation.kept(query)

    def cluster(self, query: Query) -> dict[str, Any]:
        return self._curation.cluster(query)

    def document(self, query: Query) -> dict[str, Any]:
        return self._curation.document(query)


def _parse_others(text: str) -> dict[str, Any]:
    try:
        return {} if text == _NO_OPTIONS else msgspec.json.decode(text, type=dict[str, Any])
    except ValueError:
        raise CorpusmillError("The options in this address are garbled. Copy it again.") from None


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
