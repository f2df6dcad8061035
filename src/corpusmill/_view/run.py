"""What the page shows of a run: its curves, each step's batch, and its corpora."""

from functools import cached_property
from typing import Any

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path, stamp_of
from corpusmill._corpus import Corpus, documents_of, open_corpus
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.mixture import RowMixture
from corpusmill._rows.source import PackedRow
from corpusmill._store.folder import CorpusFolder
from corpusmill._train.batches import options_of, rows_of
from corpusmill._train.metrics import Line, read_metrics
from corpusmill._train.run import Run
from corpusmill._view.corpus import LAYOUT, CorpusView
from corpusmill._view.figures import flattened
from corpusmill._view.query import Query
from corpusmill._view.sequences import Sequence, sequences_of, source_of

_POINTS = 1500
_LISTED = 512  # rows of a batch
_PREVIEW = 48  # tokens


class RunView:
    def __init__(self, run: Run) -> None:
        self._run, record = run, run.record()
        if not record.recipe or not record.corpus:
            raise CorpusmillError(f"The run {run} has not begun to train. Try again when it has.")
        if not record.recipe.reach:
            raise CorpusmillError(
                f"The run {run} lacks a note that the viewer needs. Run its training command again."
            )
        self._recipe, self._paths = record.recipe, [record.corpus.path, *record.corpus.others]
        self._lines: tuple[str, list[Line]] = "", []

    @cached_property
    def _corpora(self) -> list[Corpus]:
        fingerprints = [part.fingerprint for part in self._recipe.mixture] or [
            self._recipe.fingerprint
        ]
        own = CorpusFolder(self._run.corpus)  # which moves with the run
        return [
            open_corpus(
                own if own.version(fingerprint).exists() else CorpusFolder(path), fingerprint
            )
            for path, fingerprint in zip(self._paths, fingerprints, strict=True)
        ]

    @cached_property
    def _views(self) -> list[CorpusView]:
        views = []
        for number, corpus in enumerate(self._corpora):
            options = options_of(self._recipe, self._corpora, number, "train")
            views.append(
                CorpusView(documents_of(corpus), options.rows, options.examples, needs_target=True)
            )
        return views

    def _chosen(self, query: Query) -> CorpusView:
        return self._views[query.number("file", len(self._paths))]

    @cached_property
    def _mixture(self) -> RowMixture:
        return rows_of(self._corpora, self._recipe, "train")

    def _packed_at(self, position: int) -> tuple[RowDataset, list[PackedRow], tuple[str, int]]:
        number, position = self._mixture.locate(position)
        rows = self._mixture.parts[number]
        return rows, rows.pack_at(position), ("position", position)

    def about(self, query: Query) -> dict[str, Any]:
        layout = {name: getattr(self._recipe, name) for name in LAYOUT}
        files = list(map(display_path, self._paths)) if self._paths[1:] else None
        return {"kind": "run", "name": str(self._run), "layout": layout, "files": files}

    def _metrics(self) -> list[Line]:
        stamp = stamp_of(self._run.metrics.stat()) if self._run.metrics.exists() else ""
        if stamp != self._lines[0]:
            self._lines = stamp, list(read_metrics(self._run))
        return self._lines[1]

    def curves(self, query: Query) -> dict[str, Any]:
        """Of many steps, each point is the worst of its neighbours, so that no spike is lost."""
        lines, record = self._metrics(), self._run.record()
        size = -(-len(lines) // _POINTS) or 1
        worst = [
            max(lines[at : at + size], key=lambda line: line["loss"])
            for at in range(0, len(lines), size)
        ]
        recipe = msgspec.structs.asdict(self._recipe)
        hidden = (
            "config",
            "fingerprint",
            "tokenizer",
            "model_digest",
            "needs_target",
            "reach",
            "mixture",
        )
        facts = {"corpus": ", ".join(self._paths), "parameters": record.parameters}
        return {
            "steps": record.steps,
            "last": lines[-1] if lines else None,
            "loss": [(line["step"], line["loss"]) for line in worst],
            "speed": [(line["step"], line["tokens_per_second"]) for line in worst],
            "validation": [
                (line["step"], line["val_loss"]) for line in lines if "val_loss" in line
            ][-_POINTS:],
            "settings": flattened(facts | {k: v for k, v in recipe.items() if k not in hidden}),
        }

    def _position(self, query: Query) -> int:
        return (
            query.number("step", self._run.record().steps, first=1) - 1
        ) * self._recipe.batch_size

    def batch(self, query: Query) -> dict[str, Any]:
        first, size, listed = self._position(query), self._recipe.batch_size, []
        for position in range(first, first + min(size, _LISTED)):
            rows, (laid,), _ = self._packed_at(position)
            words = (
                self._views[0]
                .texts(rows.added_tokens)
                .texts(laid.ids[: min(_PREVIEW, laid.size)].tolist())
            )
            listed.append(
                (source_of(rows, laid.pieces[0].document), len(laid.pieces), "".join(words))
            )
        step, lines = first // size + 1, self._metrics()
        return {
            "step": step,
            "line": lines[step - 1] if step <= len(lines) else None,
            "size": size,
            "rows": listed,
        }

    def row(self, query: Query) -> dict[str, Any]:
        if "step" not in query:
            found = self._chosen(query).row(query)
            return found | {"sequences": self._as_the_model_attends(found["sequences"])}
        number = query.number("row", self._recipe.batch_size)
        rows, laid, key = self._packed_at(self._position(query) + number)
        sequences = sequences_of(rows, laid, self._views[0].texts(rows.added_tokens), *key)
        return {
            "row": number,
            "rows": self._recipe.batch_size,
            "sequences": self._as_the_model_attends(sequences),
        }

    def _as_the_model_attends(self, sequences: list[Sequence]) -> list[Sequence]:
        reach = self._recipe.reach
        assert reach
        return [
            msgspec.structs.replace(s, keeps_apart=reach.keeps_apart, window=reach.gap)
            for s in sequences
        ]

    def warnings(self, query: Query) -> list[str]:
        return self._chosen(query).warnings(query)

    def summary(self, query: Query) -> dict[str, Any]:
        return self._chosen(query).summary(query)

    def search(self, query: Query) -> dict[str, Any]:
        return self._chosen(query).search(query)
