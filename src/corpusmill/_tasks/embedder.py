"""Any model as one that gives each text a vector, or several if the text is long."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tokenizers
import torch
from numpy.typing import NDArray

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.estimates import Floats
from corpusmill._base.hashing import digest
from corpusmill._model.building import weights_digest
from corpusmill._model.forward import to_device
from corpusmill._model.inference import tune_for_inference
from corpusmill._model.text_vectors import Window, collate, groups_by_length, text_vectors
from corpusmill._run.embedder_files import is_embedder, read_embedding
from corpusmill._run.pretrained import HfModel, Pretrained, RunModel
from corpusmill._run.recipe import Embedding
from corpusmill._run.serving import load_for_use
from corpusmill._tasks.predicting import LONGEST_ROW
from corpusmill._tokenize.tokenizer import Tokenizer

Vectors = NDArray[np.float32]

_USUAL_LENGTH = 256  # A vector of more tokens says too little of each part of them.
_LOOKED_AT = 300
_OVERLAP = 8  # Neighbouring windows share this part of their tokens.
_PART, _PART_OVERLAP = 100_000, 100  # `tokenizers` needs a hundred bytes for each character.


def was_made_to_embed(source: Pretrained) -> bool:
    if isinstance(source, RunModel):
        return bool(source.recipe.embedder)
    assert isinstance(source, HfModel)
    return is_embedder(source.path)


def embedding_of(source: Pretrained) -> tuple[Embedding, int]:
    """Return a model's own pooling and prompts, or else the mean; and the tokens of a window."""
    folder = source.path if isinstance(source, HfModel) else None
    if isinstance(source, RunModel) and (own := source.recipe.embedder):
        if not source.is_finished:
            return own.embedding, own.max_length
        folder = str(source.run.model)  # Its user may have added prompts there.
    known = source.seq_len or math.inf
    if folder and (found := read_embedding(folder)):
        return found[0], int(min(found[1] or LONGEST_ROW, known, LONGEST_ROW))
    return Embedding(), int(min(known, _USUAL_LENGTH))


class Splitter:
    """Turns texts into windows. One that fits a window gets sentence-transformers' ids."""

    def __init__(self, tokenizer: Tokenizer, embedding: Embedding, max_length: int) -> None:
        self.info, self.embedding, self.max_length = tokenizer.info, embedding, max_length
        self._backend = backend = tokenizers.Tokenizer.from_buffer(tokenizer.json)
        backend.encode_special_tokens = True
        backend.no_truncation()
        backend.no_padding()
        # The offsets would be trimmed, and a token of spaces would lose its place.
        backend.post_processor = tokenizers.processors.Sequence([])
        if embedding.lowercases:
            steps = [tokenizers.normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            backend.normalizer = tokenizers.normalizers.Sequence(steps)

    def queries(self, texts: Sequence[str]) -> list[Window]:
        """A query has one vector, so a long one is cut."""
        return [own[0] for own in self._split(texts, self.embedding.query_prompt, cuts=True)]

    def passages(self, texts: Sequence[str]) -> list[list[Window]]:
        return self._split(texts, self.embedding.passage_prompt, cuts=False)

    def unknown_share(self, texts: Sequence[str]) -> float:
        """Return about the share of the texts' starts that the tokenizer cannot write."""
        unknown, starts = self.info.roles.get("unk"), [text[:_LOOKED_AT] for text in texts]
        if unknown in (None, self.info.eos):  # GPT-2 gives its EOS this role too.
            return 0
        tokens = [zip(x.ids, x.offsets, strict=True) for x in self._backend.encode_batch(starts)]
        lost = sum(stop - start for own in tokens for id, (start, stop) in own if id == unknown)
        return float(lost / max(1, sum(len("".join(text.split())) for text in starts)))

    def _split(self, texts: Sequence[str], prompt: str, cuts: bool) -> list[list[Window]]:
        unpooled = 0
        if prompt and not self.embedding.pools_prompt:
            unpooled = len(self.info.prefix) + len(self._backend.encode(prompt).ids)
        parts = [
            (number, start, prompt + text[start : start + _PART + _PART_OVERLAP])
            for number, text in enumerate(texts)
            for start in range(0, 1 if cuts else max(1, len(text) - _PART_OVERLAP), _PART)
        ]
        windows: list[list[Window]] = [[] for _ in texts]
        step = max(1, 4 * _PART * len(parts) // (1 + sum(len(text) for *_, text in parts)))
        for first in range(0, len(parts), step):
            some = parts[first : first + step]
            encodings = self._backend.encode_batch([text for *_, text in some])
            for (number, start, text), encoding in zip(some, encodings, strict=True):
                shift = start - len(prompt)
                for ids, begin, end in self._windows(encoding, len(prompt), len(text), cuts):
                    array = np.array(ids or [self.info.pad], np.int32)
                    skipped = min(unpooled, len(array) - 1)
                    windows[number].append(Window(array, skipped, begin + shift, end + shift))
        return windows

    def _windows(
        self, encoding: Any, prompt_size: int, size: int, cuts: bool
    ) -> Iterator[tuple[list[int], int, int]]:
        """Yield the fewest windows of one length that cover the tokens, and their characters."""
        prefix, suffix, ids = self.info.prefix, self.info.suffix, encoding.ids
        room = self.max_length - len(prefix) - len(suffix)
        if cuts or len(ids) <= room:
            yield [*prefix, *ids[:room], *suffix], prompt_size, size
            return
        offsets = encoding.offsets
        head = sum(stop <= prompt_size for _, stop in offsets[:room]) if prompt_size else 0
        room, count = room - head, len(ids) - head
        if room < 1:
            raise CorpusmillError(
                f"The model's prompt fills all {self.max_length} tokens. Raise --seq-len."
            )
        overlap = room // _OVERLAP
        number = math.ceil((count - overlap) / (room - overlap))
        length = math.ceil((count - overlap) / number) + overlap
        for first in np.linspace(head, len(ids) - length, number).round().astype(int).tolist():
            stop = first + length
            begin = prompt_size if first == head else max(prompt_size, offsets[first][0])
            end = size if stop == len(ids) else offsets[stop][0]
            yield [*prefix, *ids[:head], *ids[first:stop], *suffix], begin, end


class PassageVectors(NamedTuple):
    """The vectors of some passages' windows, one passage after the other."""

    vectors: Vectors
    counts: NDArray[np.int64]
    spans: NDArray[np.int64]  # Each window has a row: its first character, and its end.

    def cosines(self, query: Vectors) -> Floats:
        # With `@`, a row's last bits would depend on its place in the matrix.
        return np.asarray(np.einsum("ij,j->i", self.vectors, query), float)

    @property
    def owners(self) -> NDArray[np.int64]:
        """The index of each window's passage."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def windows_of(self, passages: Sequence[str]) -> list[str]:
        windows = zip(self.owners.tolist(), self.spans, strict=True)
        return [passages[own][start:stop] for own, (start, stop) in windows]

    def by_passage(self, scores: Floats) -> Floats:
        """Turn columns of windows into columns of passages. A passage scores as its best window."""
        return np.maximum.reduceat(scores, np.cumsum(self.counts) - self.counts, axis=1)


class Embedder:
    """A model with its splitter. Its vectors have unit length."""

    def __init__(
        self, model: Any, splitter: Splitter, step: int | None = None, is_trained: bool = True
    ) -> None:
        self.model, self.splitter, self.step = model, splitter, step
        self.is_trained = is_trained  # It has learnt to embed, and is not just any model.

    @classmethod
    def load(
        cls, source: Pretrained, device: torch.device, console: Console, precision: str = "auto"
    ) -> "Embedder":
        splitter = Splitter(source.tokenizer, *embedding_of(source))
        model, step, _ = load_for_use(source, device, console, "none", precision)
        body = model.base_model
        if getattr(body, "pooler", None):  # It is not used, and may have random weights.
            body.pooler = None
        tune_for_inference(body.eval(), "fp32")
        return cls(body, splitter, step, was_made_to_embed(source))

    @property
    def key(self) -> str:
        """Embedders with the same key give the same vectors."""
        splitter, info = self.splitter, self.splitter.info
        settings = msgspec.structs.replace(splitter.embedding, normalizes=True)
        frame = info.digest, info.prefix, info.suffix, splitter.max_length, _OVERLAP
        return digest(weights_digest(self.model), frame, settings)

    def queries(self, texts: Sequence[str]) -> Vectors:
        return self.of_windows(self.splitter.queries(texts))

    def passages(self, texts: Sequence[str]) -> PassageVectors:
        split = self.splitter.passages(texts)
        windows = [window for own in split for window in own]
        spans = np.array([(window.start, window.stop) for window in windows])
        return PassageVectors(self.of_windows(windows), np.array(list(map(len, split))), spans)

    @torch.no_grad()
    def of_windows(self, windows: Sequence[Window]) -> Vectors:
        model, splitter, device = self.model, self.splitter, self.model.device
        order = np.argsort([-len(window.ids) for window in windows], kind="stable")
        rows, found = [windows[index] for index in order], []
        for group in groups_by_length([len(row.ids) for row in rows], device):
            batch = to_device(model, collate(rows[group], splitter.info.pad), device)
            found.append(text_vectors(model, batch, splitter.embedding.pooling))
        vectors: Vectors = torch.cat(found).cpu().numpy()[np.argsort(order)]
        return vectors
