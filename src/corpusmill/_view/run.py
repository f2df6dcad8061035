"""What the page shows of a run: its curves, each step's batch, and its corpora."""

import math
from functools import cached_property
from typing import Any

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path, stamp_of
from corpusmill._corpus import open_documents
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.mixture import RowMixture
from corpusmill._rows.source import PackedRow
from corpusmill._store.documents import Documents
from corpusmill._train.data import mixed_rows, row_options
from corpusmill._train.metrics import Line, collect_series, is_extra, read_metrics, title_of
from corpusmill._train.run import Run
from corpusmill._view.corpus import LAYOUT_SETTINGS, CorpusView
from corpusmill._view.figures import settings_table
from corpusmill._view.sequences import TokenSequence, sequences_of, source_of
from corpusmill._view.server import Query

_MAX_POINTS = 1500
_MAX_LISTED_ROWS = 512
_PREVIEW_TOKENS = 48
# These fields of the recipe mean nothing to a reader.
_HIDDEN = {
    "config",
    "fingerprint",
    "tokenizer",
    "model_digest",
    "needs_target",
    "attention",
    "mixture",
    "rows_like",
    "tuning",
    "branch",
}


class RunView:
    """Answers the page's requests about a run. Each public method is one route."""

    def __init__(self, run: Run) -> None:
        state = run.read_state()
        if not state.recipe or not state.corpus:
            raise CorpusmillError(f"The run {run} has not begun to train. Try again when it has.")
        if state.recipe.task:
            raise CorpusmillError(
                f"The run {run} was made by `finetune`, and has no corpus to show. "
                f"Its curves are in {display_path(run.plot)}."
            )
        if not state.recipe.attention:
            raise CorpusmillError(
                f"The run {run} lacks a note that the viewer needs. Run its training command again."
            )
        self._run = run
        self._recipe = state.recipe
        self._attention = state.recipe.attention
        self._paths = state.corpus.paths
        self._cached_metrics: tuple[str, list[Line]] = "", []

    def about(self, query: Query) -> dict[str, Any]:
        layout = {name: getattr(self._recipe, name) for name in LAYOUT_SETTINGS}
        layout["objective"] = self._recipe.row_objective
        files = list(map(display_path, self._paths)) if len(self._paths) > 1 else None
        return {"kind": "run", "name": str(self._run), "layout": layout, "files": files}

    def curves(self, query: Query) -> dict[str, Any]:
        """In a long run, each point is the worst of its neighbours, so that no spike is lost."""
        lines, state = self._metrics(), self._run.read_state()
        stride = _stride(len(lines))
        worst = [
            max(lines[start : start + stride], key=lambda line: line["loss"])
            for start in range(0, len(lines), stride)
        ]
        series = collect_series(lines)
        curves = {
            "steps": state.steps,
            "last": lines[-1] if lines else None,
            "loss": [(line["step"], line["loss"]) for line in worst],
            "speed": [(line["step"], line["tokens_per_second"]) for line in worst],
            "validation": series.get("val_loss", [])[-_MAX_POINTS:],
            "settings": self._settings(state.parameters),
        }
        # Counting back from the end keeps each metric's newest point.
        extra = {
            title_of(name).capitalize(): points[:: -_stride(len(points))][::-1]
            for name, points in series.items()
            if is_extra(name)
        }
        if extra:
            curves["extra"] = extra
        return curves

    def batch(self, query: Query) -> dict[str, Any]:
        """List the rows of a step, each with its first source, its pieces and its first words."""
        step, size = self._step(query), self._recipe.batch_size
        first = (step - 1) * size
        listed = []
        for position in range(first, first + min(size, _MAX_LISTED_ROWS)):
            rows, (packed, *_), _ = self._packed_at(position)
            ids = packed.ids[: min(_PREVIEW_TOKENS, packed.size)].tolist()
            preview = "".join(self._views[0].token_texts(rows.added_tokens).texts(ids))
            listed.append((source_of(rows, packed.pieces[0].document), len(packed.pieces), preview))
        lines = self._metrics()
        line = lines[step - 1] if step <= len(lines) else None
        return {"step": step, "line": line, "size": size, "rows": listed}

    def row(self, query: Query) -> dict[str, Any]:
        """Show a row of a step's batch, or without a step, a row of one of the corpora."""
        if "step" not in query:
            found = self._chosen_view(query).row(query)
            return found | {"sequences": self._with_models_attention(found["sequences"])}
        size = self._recipe.batch_size
        index = query.number("row", size)
        rows, packed, key = self._packed_at((self._step(query) - 1) * size + index)
        sequences = sequences_of(rows, packed, self._views[0].token_texts(rows.added_tokens), *key)
        return {"row": index, "rows": size, "sequences": self._with_models_attention(sequences)}

    def warnings(self, query: Query) -> list[str]:
        return self._chosen_view(query).warnings(query)

    def summary(self, query: Query) -> dict[str, Any]:
        return self._chosen_view(query).summary(query)

    def search(self, query: Query) -> dict[str, Any]:
        return self._chosen_view(query).search(query)

    @cached_property
    def _corpora(self) -> list[Documents]:
        """The versions that the run trains on."""
        corpora = []
        for path, entry in zip(self._paths, self._recipe.corpora, strict=True):
            folder = self._run.corpus_folder(path, entry.fingerprint)
            corpora.append(open_documents(folder, entry.fingerprint))
        return corpora

    @cached_property
    def _views(self) -> list[CorpusView]:
        views = []
        for index, corpus in enumerate(self._corpora):
            options = row_options(self._recipe, self._corpora, index, "train")
            views.append(CorpusView(corpus, options.rows, options.per_document, needs_target=True))
        return views

    @cached_property
    def _mixture(self) -> RowMixture:
        return mixed_rows(self._recipe, self._corpora, "train")

    def _chosen_view(self, query: Query) -> CorpusView:
        return self._views[query.number("file", len(self._paths))]

    def _step(self, query: Query) -> int:
        return query.number("step", self._run.read_state().steps, first=1)

    def _packed_at(self, position: int) -> tuple[RowDataset, list[PackedRow], tuple[str, int]]:
        """Return the data set, the packed row and its masks' key at a position of the run."""
        index, position_in_corpus = self._mixture.locate(position)
        rows = self._mixture.parts[index]
        return rows, rows.pack_at(position_in_corpus), ("position", position_in_corpus)

    def _metrics(self) -> list[Line]:
        """Read metrics.jsonl again only if it has changed."""
        stamp = stamp_of(self._run.metrics.stat()) if self._run.metrics.exists() else ""
        if stamp != self._cached_metrics[0]:
            self._cached_metrics = stamp, list(read_metrics(self._run))
        return self._cached_metrics[1]

    def _settings(self, parameters: int) -> list[tuple[str, str]]:
        """List the recipe as the run stores it, which is without the fields that are defaults."""
        shown = msgspec.to_builtins(self._recipe).keys() - _HIDDEN
        recipe = {k: v for k, v in msgspec.structs.asdict(self._recipe).items() if k in shown}
        recipe |= {"recipe": self._recipe.name}
        if self._recipe.branch:
            recipe["branch"] = self._recipe.branch.checkpoint
        return settings_table({"corpus": ", ".join(self._paths), "parameters": parameters} | recipe)

    def _with_models_attention(self, sequences: list[TokenSequence]) -> list[TokenSequence]:
        keeps_apart, gap = self._attention.keeps_documents_apart, self._attention.gap
        return [msgspec.structs.replace(s, keeps_apart=keeps_apart, window=gap) for s in sequences]


def _stride(points: int) -> int:
    """Return how many points must become one, so that the page gets no more than it can draw."""
    return max(1, math.ceil(points / _MAX_POINTS))
