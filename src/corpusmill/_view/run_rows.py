"""A run's corpora as the page shows them: each step's batch, and the steps that had a text."""

from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate, islice
from typing import Any

import numpy as np

from corpusmill._base.arrays import Ints
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._corpus import open_documents
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.mixture import RowMixture
from corpusmill._rows.source import PackedRow
from corpusmill._run.data import mixed_rows, row_options, with_lone_spaces
from corpusmill._run.folder import Run, RunState
from corpusmill._run.recipe import Recipe
from corpusmill._run.spikes import Spike, mean_loss
from corpusmill._store.documents import Documents
from corpusmill._store.lines import sources_of
from corpusmill._view.corpus import CorpusView
from corpusmill._view.curves import Metrics
from corpusmill._view.figures import percentage
from corpusmill._view.places import Places
from corpusmill._view.run_corpora import find_corpora
from corpusmill._view.sequences import TokenSequence, sequences_of
from corpusmill._view.server import Query
from corpusmill._view.spikes import blame, describe, loss_of, spike_at

_LISTED_ROWS, _LISTED_DOCUMENTS = 32, 300  # An answer ends after so many, and the page asks on.
_PREVIEW_TOKENS = 48
_STEPS_OF_ROW, _STEPS_OF_HIT = 100, 10  # At most so many are listed.


class RunRows:
    def __init__(self, run: Run, state: RunState, moved: tuple[str, ...]) -> None:
        assert state.recipe
        self._run = run
        self._recipe: Recipe = state.recipe
        self._attention = state.recipe.data.attention
        self._folders = find_corpora(run, state, moved)
        self._versions, self._additions = state.versions, state.additions
        places = zip(self._folders, self._versions, strict=True)
        self.names = [str(folder or display_path(path)) for folder, (path, _) in places]
        for number in range(1, 1 + len(self._additions)):
            self.names[number] += f", addition {number}"
        self._is_mixture = len(self.names) > 1
        # Without one of its corpora, the others have their rows, but the run's order is unknown.
        self._gone = {
            index: f"The corpus that this run trains on is no longer in {self.names[index]}. If it "
            "has moved, start the viewer with `--corpus NEW_PLACE`. If it is gone, prepare the "
            "same text with the same tokenizer again."
            for index, folder in enumerate(self._folders)
            if not folder
        }

    @cached_property
    def _found(self) -> dict[int, Documents]:
        places = enumerate(zip(self._folders, self._versions, strict=True))
        return {
            n: open_documents(folder, version) for n, (folder, (_, version)) in places if folder
        }

    def _require(self, indices: Iterable[int]) -> None:
        if gone := self._gone.keys() & indices:
            raise CorpusmillError(self._gone[min(gone)])

    @property
    def corpora(self) -> list[Documents]:
        """The versions that the run trains on."""
        self._require(self._gone)
        return list(self._found.values())

    @cached_property
    def _views(self) -> dict[int, CorpusView]:
        views, recipe = {}, self._recipe
        for index, corpus in self._found.items():
            # Of the other corpora, only their fields count, so this one stands in for a lost one.
            corpora = [self._found.get(other, corpus) for other in range(len(self.names))]
            options = row_options(recipe, corpora, index, "train")
            rules = {"needs_target": True, "careful_cuts": recipe.data.careful_cuts}
            views[index] = CorpusView(corpus, options.rows, options.per_document, None, **rules)
        return views

    @cached_property
    def _mixture(self) -> RowMixture:
        return mixed_rows(self._recipe, self.corpora, "train", self._additions)

    def chosen(self, query: Query) -> CorpusView:
        self._require([index := query.number("file", len(self.names))])
        return self._views[index]

    def mixture(self, steps_done: int) -> list[list[str]]:
        """Return a table of each corpus's weight, and of how much of it has been trained on."""
        mixture = self._mixture
        taken = mixture.positions_after(steps_done * self._recipe.data.batch_size)
        table = [["Corpus", "Weight", "Of the rows", "Tokens", "Passes so far"]]
        for index, (rows, rate) in enumerate(zip(mixture.parts, mixture.rates, strict=True)):
            tokens = float(rate) * rows.source.plan.account.filled / len(rows)
            shares = f"{tokens / mixture.tokens_per_row:.1%}", percentage(float(rate), 1)
            counts = f"{rows.documents.tokens:,}", f"{taken[index] / len(rows):.3g}"
            table.append([self.names[index], *shares, *counts])
        return table

    def batch(self, query: Query, steps: int, metrics: Metrics) -> dict[str, Any]:
        """List some of a step's rows, `from` the given one on. A spike's come worst first."""
        step, size = query.number("step", steps, first=1), self._recipe.data.batch_size
        spike = spike_at(self._run, metrics, step)
        order = list(range(size))
        if spike and spike.rows:
            order.sort(key=lambda row: -mean_loss(spike.rows[row]))
        listed, documents = [], 0
        for row in order[query.number("from", size) :][:_LISTED_ROWS]:
            listed.append(self._listed(step, row, spike))
            documents += len(listed[-1]["documents"])
            if documents >= _LISTED_DOCUMENTS:
                break
        about = spike and describe(spike, self._recipe.objective)
        line = metrics.line(step)
        return {"step": step, "line": line, "size": size, "rows": listed, "spike": about}

    def _listed(self, step: int, row: int, spike: Spike | None) -> dict[str, Any]:
        """Name a row's documents, and quote the first. That is the one most at fault in a spike."""
        index, rows, (packed, *_), _ = self._packed_at(self._position_at(step, row))
        pieces = packed.pieces
        losses, order = blame(spike, row, len(pieces))
        documents, texts = [], self._views[0].token_texts(rows.added_tokens)
        for number in order:
            document, start, stop, _ = pieces[number]
            first, *_ = sources_of(rows.documents, texts, document, packed.places[start:stop])
            source = self._named(index, first.name)
            documents.append({"source": source, "token": start, "loss": losses[number]})
        start = pieces[order[0]].start
        ids = packed.ids[start : min(start + _PREVIEW_TOKENS, pieces[order[0]].stop)].tolist()
        return {
            "row": row,
            "loss": loss_of(spike.rows[row]) if spike and spike.rows else None,
            "documents": documents,
            "text": "".join(texts.texts(ids)),
        }

    def row_of_batch(self, query: Query, steps: int, metrics: Metrics) -> dict[str, Any]:
        step, size = query.number("step", steps, first=1), self._recipe.data.batch_size
        number = query.number("row", size)
        sequences = self._sequences_at(self._position_at(step, number))
        spike, pieces = spike_at(self._run, metrics, step), sequences[0].pieces
        losses, _ = blame(spike, number, len(pieces))
        for sequence in sequences:
            sequence.piece_losses = losses
        return {"row": number, "rows": size, "sequences": sequences}

    def row_of_corpus(self, query: Query, steps: int) -> dict[str, Any]:
        """`batches` says where the run has the row. It is None under another layout."""
        index, view = query.number("file", len(self.names)), self.chosen(query)
        found = view.row(query)
        found |= {"sequences": self._as_trained(index, found["sequences"]), "batches": None}
        if self._gone:
            return found
        shown, trained = view.rows_for(query), self._mixture.parts[index]
        if (shown.source.plan.key, shown.settings) != (trained.source.plan.key, trained.settings):
            return found
        positions = self._positions(index, found["row"], steps, _STEPS_OF_ROW)
        found["batches"] = list(map(self._in_batch, positions))
        if trained.masker and positions:
            (sequence,) = found["sequences"] = self._sequences_at(positions[0])
            sequence.note = f"the masks of step {found['batches'][0]['step']:,}"
        return found

    def search(self, query: Query, steps: int) -> dict[str, Any]:
        """Search one corpus after the other, or only that of `file`."""
        indices = [query.number("file", len(self.names))] if "file" in query else None
        self._require(indices := indices or list(self._found) or [0])
        starts = [0, *accumulate(len(self._found[index]) for index in indices)]
        first = query.number("from", starts[-1])
        number = sum(start <= first for start in starts) - 1
        index, start = indices[number], starts[number]

        def more_about(places: Places, result: dict[str, Any]) -> dict[str, Any]:
            target = result["target"] and result["target"] | {"file": index}
            batches = None if self._gone else self._batches_of(index, places, steps)
            return {"source": self._named(index, result["source"]), "batches": batches} | (
                {"target": target} if self._is_mixture else {}
            )

        found = self._views[index].search(Query(query | {"from": str(first - start)}), more_about)
        found["notes"] += [
            f"Not searched, and no steps are known: {x}" for x in self._gone.values()
        ]
        return found | {"next": start + found["next"], "of": starts[-1]}

    def _batches_of(self, index: int, places: Places, steps: int) -> list[dict[str, int]]:
        places = places.under(self._mixture.parts[index])
        positions = self._positions(index, places.rows, steps, _STEPS_OF_HIT)
        return [self._in_batch(at) | places.marked_in(self._packed_at(at)[2]) for at in positions]

    def _positions(self, index: int, rows: int | Ints, steps: int, most: int) -> list[int]:
        count = steps * self._recipe.data.batch_size
        return list(islice(self._mixture.positions_of(index, rows, count), most))

    def _in_batch(self, position: int) -> dict[str, int]:
        earlier_steps, row = divmod(position, self._recipe.data.batch_size)
        return {"step": earlier_steps + 1, "row": row}

    def _position_at(self, step: int, row: int) -> int:
        return (step - 1) * self._recipe.data.batch_size + row

    def _sequences_at(self, position: int) -> list[TokenSequence]:
        index, rows, packed, key = self._packed_at(position)
        texts = self._views[0].token_texts(rows.added_tokens)
        return self._as_trained(index, sequences_of(rows, packed, texts, *key))

    def _packed_at(self, position: int) -> tuple[int, RowDataset, list[PackedRow], tuple[str, int]]:
        """Return the corpus's number, its rows, and the packed row with its masks' key."""
        index, position_in_corpus = self._mixture.locate(position)
        rows = self._mixture.parts[index]
        return index, rows, rows.pack_at(position_in_corpus), ("position", position_in_corpus)

    def _named(self, index: int, source: str) -> str:
        return f"{self.names[index]}: {source}" if self._is_mixture else source

    def _as_trained(self, index: int, sequences: list[TokenSequence]) -> list[TokenSequence]:
        """Give sequences the labels and the attention of the run, and name their corpus."""
        for piece in (piece for s in sequences for piece in s.pieces + s.sources):
            piece.name = self._named(index, piece.name)
        attention = self._attention
        for sequence in sequences:
            row = {"input_ids": sequence.ids, "labels": sequence.labels}
            row["position_ids"] = sequence.positions
            labels = with_lone_spaces({n: np.array(row[n]) for n in row}, self._recipe)["labels"]
            sequence.labels, sequence.loss = labels.tolist(), ((labels != IGNORED) * 1).tolist()
            sequence.keeps_apart, sequence.window = attention.keeps_documents_apart, attention.gap
            if attention.counts_on or (sequence.is_causal and not sequence.keeps_apart):
                sequence.positions = list(range(len(labels)))
        return sequences
