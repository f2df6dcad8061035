"""Asking a model how likely tokens are. Logits are computed only where there is a target."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.estimates import Floats
from corpusmill._evaluate.prefix_trees import PrefixTree, prefix_trees
from corpusmill._evaluate.settings import ComputeSettings
from corpusmill._model.families import family_of
from corpusmill._model.forward import autocast, tokens_per_slice
from corpusmill._model.inference import tune_for_inference
from corpusmill._rows.collating import additive_mask
from corpusmill._store.table import Bools
from corpusmill._tokenize.tokenizer import TokenizerInfo

T = TypeVar("T")
Progress = Callable[[float], None]  # It is told the share of the work that is done.

_TREE_NODES = 256  # In a larger tree, attention would cost more than sharing saves.
_CPU_TOKENS, _GPU_TOKENS = 1024, 8192  # A forward pass takes about this many.


class Window(NamedTuple):
    """What a causal model sees at once. The tokens from `first_target` on are predicted."""

    ids: list[int]
    first_target: int


class Cloze(NamedTuple):
    """A sequence in which a masked model predicts one token."""

    ids: list[int]  # They are framed, and masked from the target to the end of its word.
    position: int
    target: int


def part_of(progress: Progress, start: float, size: float) -> Progress:
    """Return the progress of a part of the work."""
    return lambda share: progress(start + share * size)


class _Scorer:
    def __init__(
        self,
        model: Any,
        info: TokenizerInfo,
        seq_len: int,
        device: torch.device,
        settings: ComputeSettings,
    ) -> None:
        # Weights in half precision need no autocast.
        self._precision = "fp32" if settings.precision == "auto" else settings.precision
        tune_for_inference(model, self._precision)
        self.info = info
        self.seq_len = seq_len
        self._model = model
        self._family = family_of(model.config)
        self._device = device
        self._max_sequences = settings.batch_size or sys.maxsize
        self._max_tokens = _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS
        if device.type != "cpu" and self._family.head_transform(model) is None:
            self._max_tokens = tokens_per_slice(device)  # Its logits cannot be sliced.

    def _batches(
        self, rows: Sequence[T], length: Callable[[T], int], sequences: Callable[[T], int]
    ) -> Iterator[list[T]]:
        """Group rows by length, longest first, so that too little memory shows at once."""
        batch: list[T] = []
        count = 0
        for row in sorted(rows, key=length, reverse=True):
            count += sequences(row)
            if batch and (
                (len(batch) + 1) * length(batch[0]) > self._max_tokens
                or count > self._max_sequences
            ):
                yield batch
                batch, count = [], sequences(row)
            batch.append(row)
        if batch:
            yield batch

    def _padded(self, rows: Sequence[Sequence[int]], value: int) -> Tensor:
        length = max(map(len, rows))
        return torch.tensor([[*row, *[value] * (length - len(row))] for row in rows])

    @torch.no_grad()
    def _predict(
        self, inputs: dict[str, Any], places: Sequence[int], targets: Sequence[int]
    ) -> tuple[Floats, Bools]:
        """Return each target's log-probability, and whether it is the likeliest token.

        A place is an index into the flattened rows, and may have several targets.
        """
        device = self._device
        inputs = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
        distinct, place_of = np.unique(places, return_inverse=True)
        scores, is_top = np.empty(len(places)), np.empty(len(places), bool)
        start = 0
        with autocast(device, self._precision):
            for logits in self._logits(inputs, torch.from_numpy(distinct).to(device)):
                here = np.flatnonzero((place_of >= start) & (place_of < start + len(logits)))
                rows = torch.from_numpy(place_of[here] - start).to(device)
                start += len(logits)
                logits = logits.float()
                logits -= logits.amax(1, keepdim=True)
                below_top = logits[rows, torch.from_numpy(np.asarray(targets)[here]).to(device)]
                scores[here] = (below_top - logits.exp_().sum(1).log()[rows]).cpu().numpy()
                is_top[here] = (below_top == 0).cpu().numpy()
        if not np.isfinite(scores).all():
            remedy = "Check its weights" if self._precision == "fp32" else "Leave out --precision"
            raise CorpusmillError(f"The model's output is not finite. {remedy}.")
        return scores, is_top

    def _logits(self, inputs: dict[str, Any], places: Tensor) -> Iterator[Tensor]:
        """Yield the logits at these places, a slice at a time where the family allows it."""
        model = self._model
        output, transform = model.get_output_embeddings(), self._family.head_transform(model)
        self._family.fit_attention(model, inputs["input_ids"].shape[1])
        if transform is not None:
            hidden = model.base_model(**inputs).last_hidden_state.flatten(0, 1)[places]
            cap = self._family.logit_cap(model.config)
            for part in torch.split(transform(hidden), tokens_per_slice(self._device)):
                yield output(part).float().div_(cap).tanh_().mul_(cap) if cap else output(part)
            return

        # An unknown head may do anything before or after its last matrix, so the model runs it.
        has_picked = False

        def pick_places(module: Any, arguments: tuple[Tensor]) -> Tensor:
            nonlocal has_picked
            has_picked = True
            return arguments[0].flatten(0, 1)[None, places]

        with output.register_forward_pre_hook(pick_places):
            logits = model(**inputs).logits.flatten(0, 1)
        yield logits if has_picked else logits[places]


class CausalScorer(_Scorer):
    """Scores each token by those before it."""

    @property
    def start(self) -> list[int]:
        """What a text's first token is predicted from: BOS or, as is the custom, EOS."""
        first = self.info.roles.get("bos", self.info.eos)
        if self.info.prefix:
            return self.info.prefix
        if first is None:
            raise CorpusmillError(
                f"The tokenizer {self.info.name} has no token to start a text with. "
                "Name one as bos_token or eos_token in its tokenizer_config.json."
            )
        return [first]

    def windows(self, ids: Any, first_target: int) -> Iterator[Window]:
        """Cover a sequence of any length, so that each token is predicted once.

        The windows are those of `lm_eval`. They follow one another, and the last reaches back as
        far as it can. With a context of 3, the targets being in capitals:

            s a b c d e f g    becomes    s A B C,   c D E F,   d e f G
        """
        for first in range(first_target, len(ids), self.seq_len):
            stop = min(first + self.seq_len, len(ids))
            start = max(0, stop - self.seq_len - 1)
            yield Window(np.asarray(ids[start:stop]).tolist(), first - start)

    def score(self, windows: Sequence[Window], progress: Progress) -> list[Floats]:
        """Return the log-probabilities of each window's targets."""
        # Only a known family is known to go by the mask and the positions that it is given.
        is_known = self._family.keeps_documents_apart and not self._family.is_generic
        max_nodes = _TREE_NODES if is_known else 0
        trees = list(prefix_trees([w.ids for w in windows], max_nodes, self._max_sequences))
        scores: dict[int, Floats] = {}
        for batch in self._batches(trees, lambda tree: len(tree.ids), lambda tree: len(tree.paths)):
            length = len(batch[0].ids)
            places, targets, sizes = [], [], {}
            for row, tree in enumerate(batch):
                for index, path in tree.paths.items():
                    ids, first = windows[index]
                    places += [row * length + node for node in path[first - 1 :]]
                    targets += ids[first:]
                    sizes[index] = len(ids) - first
            values, _ = self._predict(self._inputs(batch), places, targets)
            parts = np.split(values, np.cumsum(list(sizes.values()))[:-1])
            scores.update(zip(sizes, parts, strict=True))
            progress(len(scores) / len(windows))
        return [scores[index] for index in range(len(windows))]

    def _inputs(self, trees: list[PrefixTree]) -> dict[str, Any]:
        ids = self._padded([tree.ids for tree in trees], self.info.pad)
        inputs = {"input_ids": ids, "use_cache": False}
        if all(len(tree.paths) == 1 for tree in trees):  # No token looks ahead at the padding.
            return inputs
        may_attend = np.stack([tree.may_attend(ids.shape[1]) for tree in trees])
        return inputs | {
            "position_ids": self._padded([tree.positions for tree in trees], 0),
            "attention_mask": additive_mask(torch.from_numpy(may_attend), self._model.dtype),
        }


class MaskedScorer(_Scorer):
    """Scores each token by those around it, with the rest of its word masked too.

    Otherwise "sou" and "##venir" would give each other away, and a tokenizer with short tokens
    would seem the best. The method is PLL-word-l2r, of Kauf and Ivanova (2023).
    """

    def cloze(self, ids: Any, position: int, word_stop: int, context: int) -> Cloze:
        """Mask `ids` from `position` up to `word_stop`, and keep as much around as fits."""
        prefix, suffix = self.info.prefix, self.info.suffix
        room = min(context, self.seq_len) - len(prefix) - len(suffix)
        start = max(0, min(position - room // 2, len(ids) - room))
        seen = np.array(ids[start : start + room], np.int64)
        seen[position - start : word_stop - start] = self.info.mask
        framed = [*prefix, *seen.tolist(), *suffix]
        return Cloze(framed, len(prefix) + position - start, int(ids[position]))

    def score(self, clozes: Sequence[Cloze], progress: Progress) -> tuple[Floats, Bools]:
        """Return each target's log-probability, and whether it was the model's first guess."""
        # Where two sentences differ in one token, masking that gives the same row for both.
        by_row: dict[tuple[int, ...], list[int]] = {}
        for index, cloze in enumerate(clozes):
            by_row.setdefault(tuple(cloze.ids), []).append(index)
        scores, is_top = np.empty(len(clozes)), np.empty(len(clozes), bool)
        done = 0
        for batch in self._batches(list(by_row), len, lambda row: 1):
            indices = [index for row in batch for index in by_row[row]]
            places = [
                number * len(batch[0]) + clozes[index].position
                for number, row in enumerate(batch)
                for index in by_row[row]
            ]
            inputs = {
                "input_ids": self._padded(batch, self.info.pad),
                "attention_mask": self._padded([[1] * len(row) for row in batch], 0),
            }
            targets = [clozes[index].target for index in indices]
            scores[indices], is_top[indices] = self._predict(inputs, places, targets)
            done += len(indices)
            progress(done / len(clozes))
        return scores, is_top


Scorer = CausalScorer | MaskedScorer
