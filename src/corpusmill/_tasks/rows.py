"""Turning examples into rows and batches, with the ids that a pipeline will give the model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import tokenizers
import torch

from corpusmill._base.errors import CorpusmillError
from corpusmill._model.families import Batch
from corpusmill._rows.masking import IGNORED
from corpusmill._run.recipe import MultiLabel, Task
from corpusmill._tasks.entities import continuing
from corpusmill._tasks.examples import Example
from corpusmill._tokenize.adapting import prepends_space
from corpusmill._tokenize.canonical import is_byte_level, steps_of
from corpusmill._tokenize.tokenizer import Tokenizer, tokenizer_from

_ENCODED_AT_ONCE = 1024
_MOST_UNKNOWN = 0.2


class Row(NamedTuple):
    """An example as the model sees it. A long sentence of tagged words takes several rows."""

    example: int
    ids: list[int]
    type_ids: list[int]
    labels: Any  # This is a label's id, a number, the ids of its labels, or an id for each token.
    # For a tagger, this maps the words of the example to the positions of their first tokens.
    words: dict[int, int]


def task_tokenizer(tokenizer: Tokenizer, takes_words: bool, is_pair: bool) -> Tokenizer:
    """Build into a tokenizer what the task needs, so that a pipeline needs no options for it."""
    spec, info = msgspec.json.decode(tokenizer.json), tokenizer.info
    adds_space = any(step.get("add_prefix_space") for step in steps_of(spec.get("pre_tokenizer")))
    adds_space = adds_space or prepends_space(spec)
    normalizers = steps_of(spec.get("normalizer"))
    space = {"type": "Prepend", "prepend": " "}
    if takes_words and is_byte_level(spec) and not adds_space and space not in normalizers:
        # With this, words that are given one by one get the ids that they have in a sentence.
        spec["normalizer"] = {"type": "Sequence", "normalizers": [*normalizers, space]}
    if is_pair and not info.suffix and info.eos is not None:  # The two texts would run together.
        backend = tokenizers.Tokenizer.from_buffer(tokenizer.json)
        names = {str(backend.id_to_token(id)): id for id in (*info.prefix, info.eos)}
        single = [*map(backend.id_to_token, info.prefix), "$A"]
        pair = [*single, backend.id_to_token(info.eos), "$B"]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single, pair, list(names.items())
        )
        spec = msgspec.json.decode(backend.to_str())
    return tokenizer_from(info.name, spec, tokenizer.config)


def refuse_unknown_text(share: float, model: str, file: str) -> None:
    if share > _MOST_UNKNOWN:
        raise CorpusmillError(
            f"The tokenizer of {model} cannot write {file}: it reads {share:.0%} of the words as "
            "unknown. Name a model that knows this script, such as FacebookAI/xlm-roberta-base, "
            "or make one with `corpusmill pretrain`."
        )


class RowEncoder(ABC):
    """Makes rows of at most `max_length` tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._info = tokenizer.info
        self._backend = tokenizers.Tokenizer.from_buffer(tokenizer.json)
        self._backend.encode_special_tokens = True
        self.too_long = 0  # This counts the examples that were truncated or split.

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        rows: list[Row] = []
        for start in range(0, len(examples), _ENCODED_AT_ONCE):
            part = examples[start : start + _ENCODED_AT_ONCE]
            encodings = self._encodings([example.texts for example in part])
            for index, (example, encoding) in enumerate(zip(part, encodings, strict=True), start):
                rows += self._rows(index, example, encoding)
        return rows

    @abstractmethod
    def _encodings(self, texts: list[tuple[str, ...]]) -> Any: ...

    @abstractmethod
    def _rows(self, index: int, example: Example, encoding: Any) -> Iterator[Row]: ...

    def unknown_share(self, examples: Sequence[Example]) -> float:
        """Return the share of words that have an unknown token, in a sample of the examples."""
        unknown = self._info.roles.get("unk", self._info.eos)
        if unknown == self._info.eos:  # GPT-2 gives its EOS this role too.
            return 0
        sample = examples[:: math.ceil(len(examples) / _ENCODED_AT_ONCE)]
        texts = [" ".join(example.texts).split() for example in sample]
        words = lost = 0
        for found in self._backend.encode_batch(texts, True, add_special_tokens=False):
            tokens = zip(found.word_ids, found.ids, strict=True)
            lost += len({word for word, id in tokens if id == unknown})
            words += len(set(found.word_ids))
        return lost / max(1, words)


class TextEncoder(RowEncoder):
    """Makes one row of a text or of two, and truncates what is too long."""

    def __init__(
        self, tokenizer: Tokenizer, target_of: Callable[[Sequence[str]], Any], max_length: int
    ) -> None:
        """`target_of` turns an example's labels into what the loss compares with."""
        super().__init__(tokenizer)
        self._backend.enable_truncation(max_length)
        self._target_of = target_of

    def _encodings(self, texts: list[tuple[str, ...]]) -> Any:
        return self._backend.encode_batch([t if len(t) == 2 else t[0] for t in texts])

    def _rows(self, index: int, example: Example, encoding: Any) -> Iterator[Row]:
        self.too_long += bool(encoding.overflowing)
        ids = encoding.ids or [self._info.pad]  # A normalizer may leave nothing of a text.
        yield Row(index, ids, encoding.type_ids or [0], self._target_of(example.labels), {})


class WordEncoder(RowEncoder):
    """Makes the rows of a sentence of tagged words. A tag outside `labels` gets no loss."""

    def __init__(
        self, tokenizer: Tokenizer, labels: Sequence[str], has_entities: bool, max_length: int
    ) -> None:
        super().__init__(tokenizer)
        self._ids = {label: id for id, label in enumerate(labels)}
        self._has_entities = has_entities
        self._room = max_length - len(self._info.prefix) - len(self._info.suffix)

    def _encodings(self, texts: list[tuple[str, ...]]) -> Any:
        return self._backend.encode_batch(texts, True, add_special_tokens=False)

    def _rows(self, index: int, example: Example, encoding: Any) -> Iterator[Row]:
        """Split between words. Every token is trained on, since a pipeline labels every token."""
        prefix, suffix = self._info.prefix, self._info.suffix
        tokens = zip(encoding.word_ids, encoding.ids, strict=True)
        parts: list[list[tuple[int, list[int]]]] = []
        room = 0
        for word, group in groupby(tokens, key=lambda token: token[0]):
            ids = [id for _, id in group][: self._room]
            if len(ids) > room:
                parts.append([])
                room = self._room
            parts[-1].append((word, ids))
            room -= len(ids)
        self.too_long += len(parts) > 1
        for part in parts:
            ids, labels, words = list(prefix), [IGNORED] * len(prefix), {}
            for word, word_ids in part:
                words[word] = len(ids)
                ids += word_ids
                tag = example.labels[word]
                labels.append(self._ids.get(tag, IGNORED))
                labels += [self._later_label(tag)] * (len(word_ids) - 1)
            ids += suffix
            yield Row(index, ids, [0] * len(ids), labels + [IGNORED] * len(suffix), words)

    def _later_label(self, tag: str) -> int:
        return self._ids.get(continuing(tag) if self._has_entities else tag, IGNORED)


class Collator(NamedTuple):
    """Pads rows to the longest among them."""

    pad: int
    has_type_ids: bool
    has_label_per_token: bool
    width: int  # If a row has several labels, they become so many zeros and ones.

    @classmethod
    def of(cls, task: Task, pad: int, has_type_ids: bool) -> "Collator":
        width = len(task.labels) if isinstance(task, MultiLabel) else 0
        return cls(pad, has_type_ids, task.head == "tag", width)

    def __call__(self, rows: Sequence[Row]) -> Batch:
        length = max(len(row.ids) for row in rows)

        def padded(lists: Sequence[Sequence[float]], value: int) -> torch.Tensor:
            return torch.tensor([[*values] + [value] * (length - len(values)) for values in lists])

        labels = [row.labels for row in rows]
        if self.has_label_per_token:
            targets = padded(labels, IGNORED)
        elif self.width:
            targets = torch.zeros(len(rows), self.width)
            for target, ids in zip(targets, labels, strict=True):
                target[ids] = 1
        else:
            targets = torch.tensor(labels)
        batch = {
            "input_ids": padded([row.ids for row in rows], self.pad),
            "attention_mask": padded([[1] * len(row.ids) for row in rows], 0),
            "labels": targets,
        }
        if self.has_type_ids:
            batch["token_type_ids"] = padded([row.type_ids for row in rows], 0)
        return batch
