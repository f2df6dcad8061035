"""What the page shows of a corpus."""

import threading
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.settings import changed, parse
from corpusmill._base.units import plural
from corpusmill._inspect.summary import corpus_facts, warnings_for
from corpusmill._rows.account import LEFT_OUT
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.layout import with_usual_choices
from corpusmill._rows.settings import ExampleSettings, RowOptions, RowSettings
from corpusmill._store.documents import Documents
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._view.figures import flattened, histogram, share
from corpusmill._view.images import read_image
from corpusmill._view.query import Query
from corpusmill._view.search import searcher_of
from corpusmill._view.sequences import sequences_of, source_of

LAYOUT = ("seq_len", "objective", "packing")
_LONGEST_ROW = 1 << 17
_SKIPS_LISTED = 200
_SEARCHED_TOKENS = 1 << 21
_SAMPLES, _SAMPLE = 50, 4096  # stretches of documents in the histogram, and their length


class CorpusView:
    def __init__(
        self,
        documents: Documents,
        settings: RowSettings,
        examples: ExampleSettings,
        image_dir: str | None = None,
        needs_target: bool = False,
    ) -> None:
        self._documents, self._settings, self._examples = documents, settings, examples
        self._needs_target = needs_target
        self._image_dir = image_dir or documents.manifest.image_dir
        self._laid_out, self._lock = lru_cache(16)(self._lay_out), threading.Lock()
        self.texts = lru_cache(4)(self._texts)
        self._warnings = lru_cache(16)(warnings_for)

    def _lay_out(self, *layout: str | None) -> RowDataset:
        asked = parse(RowOptions, {name: v or None for name, v in zip(LAYOUT, layout, strict=True)})
        settings = changed(self._settings, **asked.given_in(asked.rows))
        if settings.seq_len > _LONGEST_ROW:
            raise CorpusmillError(f"The page draws rows of up to {_LONGEST_ROW:,} tokens.")
        return RowDataset(self._documents, settings, self._examples, self._needs_target)

    def _texts(self, added: tuple[str, ...]) -> TokenTexts:
        tokenizer = self._documents.load_tokenizer()
        return TokenTexts(tokenizer.with_tokens(added) if added else tokenizer)

    def _rows(self, query: Query) -> RowDataset:
        with self._lock:  # the page asks for several things at once, and one plan will do
            return self._laid_out(*map(query.get, LAYOUT))

    def about(self, query: Query) -> dict[str, Any]:
        usual = with_usual_choices(self._documents, self._settings)
        layout = {name: getattr(usual, name) for name in LAYOUT}
        holds, roles = self._documents.holds, self._documents.tokenizer.roles
        is_out = {"concat": holds["pairs"], "best-fit": holds["pairs"], "fim": holds["examples"]}
        unfit = [name for name, out in is_out.items() if out]
        unfit += ["mlm"] * bool(holds["pairs"] or "mask" not in roles)
        name = str(self._documents.folder)
        return {"kind": "corpus", "name": name, "layout": layout, "unfit": unfit}

    def row(self, query: Query) -> dict[str, Any]:
        rows = self._rows(query)
        number = query.number("row", len(rows))
        laid = rows.pack(number)
        sequences = sequences_of(rows, laid, self.texts(rows.added_tokens), "row", number)
        return {"row": number, "rows": len(rows), "sequences": sequences}

    def image(self, query: Query) -> tuple[str, bytes]:
        images = self.row(query)["sequences"][0].images
        return read_image(self._image_dir, images[query.number("image", len(images))].name)

    def warnings(self, query: Query) -> list[str]:
        return list(self._warnings(self._rows(query)).values())

    def summary(self, query: Query) -> dict[str, Any]:
        facts, rows = corpus_facts(self._documents), self._rows(query)
        account, settings = rows.account, rows.settings
        positions = account["in_rows"] + account["added"] + account["padding"]
        tiles = [
            (
                "Documents",
                f"{facts['documents']:,}",
                f"of {plural(facts['records'], 'record')} read",
            ),
            ("Tokens", f"{facts['tokens']:,}", f"vocabulary {facts['vocab_size']:,}"),
            ("Bytes per token", str(facts["bytes_per_token"] or "–"), facts["tokenizer"]),
            (
                "Rows",
                f"{len(rows):,}",
                f"of {settings.seq_len:,}, {settings.objective}, {settings.packing}",
            ),
            (
                "Open to masking" if rows.masker else "Trained on",
                share(account["targets"], positions),
                "of all positions",
            ),
            (
                "Padding",
                share(account["padding"], positions),
                plural(account["padding"], "position"),
            ),
        ]
        lost = [
            ("Cut", f"from {plural(account['cut']['items'], 'document')}", account["cut"]["tokens"])
        ]
        lost = lost[: bool(account["cut"]["items"])]
        for reason, count in account["left_out"].items():
            noun, why = LEFT_OUT[reason]
            lost.append(("Left out", f"{plural(count['items'], noun)}: {why}", count["tokens"]))
        tokens = [("In rows", "", account["in_rows"]), *lost]
        if elsewhere := facts["tokens"] - account["stored"]:
            tokens.append(("Held out", f"not in the split {settings.split}", elsewhere))
        records = [
            ("Stored", "", facts["documents"]),
            *(("Skipped", *pair) for pair in facts["skipped"].items()),
        ]
        manifest = self._documents.manifest
        made = {
            "inputs": ", ".join(map(display_path, manifest.arguments[:20])),
            "fingerprint": facts["fingerprint"],
        }
        made |= {"fields": ", ".join(facts["fields"]) or None}
        made |= {
            k: v
            for k, v in manifest.shaping.items()
            if k not in ("framing", "marks", "chat_template")
        }
        return {
            "tiles": tiles,
            "histogram": self._histogram,
            "accounts": [("Records", records), ("Tokens", tokens)],
            "tables": [self._skipped(), {"title": "How it was made", "rows": flattened(made)}],
        }

    @cached_property
    def _histogram(self) -> dict[str, Any]:
        count = len(self._documents)
        firsts = range(0, count, max(_SAMPLE, count // _SAMPLES))
        lengths = [self._documents.table(at, min(at + _SAMPLE, count)).lengths for at in firsts]
        return histogram(np.concatenate(lengths), "document", count)

    def _skipped(self) -> dict[str, Any]:
        skips = islice(self._documents.skips(), _SKIPS_LISTED)
        rows = [
            (f"{display_path(file)}, {unit} {n:,}", s.reason, s.detail)
            for s, (file, unit, n) in skips
        ]
        title = "Skipped records" + f", the first {_SKIPS_LISTED}" * (len(rows) == _SKIPS_LISTED)
        return {"title": title, "rows": rows}

    def _read(self, first: int) -> tuple[NDArray[Any], NDArray[np.int64]]:
        table = self._documents.table(first, min(first + _SAMPLE, len(self._documents)))
        count = max(1, int(np.searchsorted(np.cumsum(table.lengths), _SEARCHED_TOKENS)))
        ids = np.concatenate(self._documents.gather(table.starts[:count], table.lengths[:count]))
        return ids, np.append(table.starts[:count] - table.starts[0], len(ids))

    def search(self, query: Query) -> dict[str, Any]:
        count, rows = len(self._documents), self._rows(query)
        hits, after = searcher_of(self.texts(())).search(
            query.get("text", ""), self._read, query.number("from", count), count
        )
        found = []
        for hit in hits:
            place = int(self._documents.table(hit.item, hit.item + 1).starts[0]) + hit.token
            target = None
            if (at := rows.source.plan.row_of(hit.item, place)) is not None:
                row, side = divmod(at, rows.sequences)
                places = rows.pack(row)[side].places
                target = {"row": row, "side": side, "token": int(np.argmax(places == place))}
            found.append(hit._asdict() | {"source": source_of(rows, hit.item), "target": target})
        return {"hits": found, "next": after, "of": count}
