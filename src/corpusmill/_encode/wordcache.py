"""The engine for Unigram: the reference encodes each distinct word once, and the ids are gathered.

A word here is white space and what follows it. That gives the ids of the whole text only where the
tokenizer itself splits, and its normalizer does not look across: `_splitter` decides.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, count, islice

import numpy as np

from corpusmill._encode.adapting import is_greedy, matched_tokens
from corpusmill._encode.canonical import Json, steps_of
from corpusmill._encode.engines import (
    WORD_CACHE,
    Encoded,
    Reference,
    UnfitError,
    gathered,
    in_batches,
)
from corpusmill._encode.hard_strings import probe

_CUT = b"\xff"  # no UTF-8 holds it
_ENTRY = 150  # bytes that Python adds to a word and its ids
_AT_ONCE = 1 << 18  # bytes of text: as words they take ten times as much
# These change a character, or one with its combining marks, whatever stands beside it.
_LOCAL = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "Precompiled"}
_SPACES = {" {2,}", " +", r"\s+"}
_AFTER_A_WORD = re.compile(r"(?<=[\w!-~])(?= )")

Splitter = Callable[[bytes], list[bytes]]


class WordCache:
    name = "wordcache"
    library = "tokenizers"

    def __init__(self, spec: Json, parse_special: bool, reference: Reference) -> None:
        self._reference = reference
        self._split = _splitter(spec, parse_special)
        tokens = matched_tokens(spec, parse_special)
        self.avoids = [token["content"].encode() for token in tokens if is_greedy(token)]

    @staticmethod
    def probe(code_point: int) -> bytes:
        """Between single spaces too, since a normalizer may drop it or join it to one."""
        return f"x {chr(code_point)} ".encode() + probe(code_point)

    def renew(self) -> None:
        self._numbers: dict[bytes, int] = defaultdict(count().__next__)
        self._ids, self._edges = array("I"), array("q", [0])
        self._size = 0

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        found = [Encoded.of([])]
        for some in in_batches(texts, _AT_ONCE):
            if self._size > WORD_CACHE * 3 // 4:
                self.renew()
            found.append(self._gather(list(map(self._split, some))))
        return Encoded(*map(np.concatenate, zip(*found, strict=True)))

    def _gather(self, texts: list[list[bytes]]) -> Encoded:
        counts, known = np.array(list(map(len, texts))), len(self._numbers)
        words = chain.from_iterable(texts)
        numbers = np.fromiter(map(self._numbers.__getitem__, words), np.int64, counts.sum())
        self._learn(list(islice(reversed(self._numbers), len(self._numbers) - known))[::-1])
        edges = np.frombuffer(self._edges, np.int64)
        starts = edges[numbers]
        lengths = edges[numbers + 1] - starts
        ids = gathered(np.frombuffer(self._ids, np.uint32), starts, lengths)
        return Encoded(ids, np.add.reduceat(lengths, np.cumsum(counts) - counts))

    def _learn(self, words: list[bytes]) -> None:
        ids, lengths = self._reference.encode(words)
        self._edges.frombytes((len(self._ids) + np.cumsum(lengths)).tobytes())
        self._ids.frombytes(ids.tobytes())
        self._size += ids.nbytes + sum(map(len, words)) + _ENTRY * len(words)


def _before_spaces(text: bytes) -> list[bytes]:
    return text.replace(b" ", _CUT + b" ").split(_CUT)


def _before_spaces_and_lines(text: bytes) -> list[bytes]:
    return _before_spaces(text.replace(b"\n", _CUT + b"\n"))


def _after_words(text: bytes) -> list[bytes]:
    """Slower, but it keeps a run of white space together, for a normalizer that shortens it."""
    return list(map(str.encode, _AFTER_A_WORD.split(text.decode())))


def _splitter(spec: Json, parse_special: bool) -> Splitter:
    steps = steps_of(spec.get("pre_tokenizer"))
    drops_spaces = bool(steps) and steps[0]["type"] == "WhitespaceSplit"
    # Later steps see one word at a time. Only Metaspace asks whether that begins the text.
    metaspace, *later = steps[drops_spaces:] or [{"type": None}]
    if metaspace["type"] != "Metaspace" or not metaspace.get("split", True):
        raise UnfitError("the tokenizer does not split the text at spaces")
    if any(step["type"] == "Metaspace" for step in later):
        raise UnfitError("the tokenizer marks spaces twice")
    if spec["model"].get("unk_id") is None:
        raise UnfitError("the tokenizer has no unknown token to be checked with")
    for token in matched_tokens(spec, parse_special):
        content = token["content"]
        # Normalizing may put a space into it, or hide it from the search for greedy tokens.
        is_altered = token.get("normalized") and (is_greedy(token) or not content.isascii())
        if is_altered or content.split() != [content]:
            raise UnfitError(f"the added token {content!r} may reach across a space")
    sees_runs = [_sees_runs(step, metaspace) for step in steps_of(spec.get("normalizer"))]
    if any(sees_runs):
        return _after_words
    return _before_spaces_and_lines if drops_spaces else _before_spaces


def _sees_runs(step: Json, metaspace: Json) -> bool:
    """Whether a normalizer's step depends on all of a run of white space. It may see no more."""
    kind, pattern = step["type"], step.get("pattern", {})
    sides = pattern.get("String", ""), step.get("content", "")
    if kind in _LOCAL or all(side.split() == [side] for side in sides):
        return False
    if pattern.get("Regex") in _SPACES and step["content"] in (" ", metaspace["replacement"]):
        return True
    if kind == "Strip" and not step["strip_left"]:
        return True
    raise UnfitError(f"the normalizer's {kind} step may reach across a space")
