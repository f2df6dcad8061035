"""Where a text may be cut into words that keep their ids, as told by the tokenizer.json.

That is only where the pre-tokenizer splits anyway and the normalizer does not look across. A word
begins with its white space, or with `START` if it begins a text.
"""

import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from corpusmill._tokenize.adapting import is_greedy
from corpusmill._tokenize.canonical import Json, steps_of
from corpusmill._tokenize.engines import UnfitError

START = b"\xff"  # no UTF-8 holds it
_LINES = {"type": "Split", "pattern": {"String": "\n"}, "behavior": "Isolated", "invert": False}
# These change a character, or one with its combining marks, whatever stands beside it.
_LOCAL = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "Precompiled"}
_RUNS = {" {2,}", " +", r"\s+"}
# The first bytes of Unicode's spaces and invisible signs, and of their neighbours.
_MAYBE_BLANK = b"\xc2\xe1\xe2\xe3\xef"
_CLUSTER = 5  # bytes: Precompiled may swallow a character's marks with it, up to this size


class Rules:
    def __init__(self, spec: Json, tokens: list[Json], normalize: Callable[[str], str]) -> None:
        """`tokens` are the added tokens that a text can hold."""
        steps, normalizers = steps_of(spec.get("pre_tokenizer")), steps_of(spec.get("normalizer"))
        self.drops_spaces = bool(steps) and steps[0]["type"] == "WhitespaceSplit"
        metaspace, *later = steps[self.drops_spaces :] or [{"type": None}]
        if metaspace["type"] != "Metaspace" or not metaspace.get("split", True):
            raise UnfitError("the tokenizer does not split the text at spaces")
        # Later steps see one word at a time, and only this one asks whether that begins the text.
        if any(step["type"] == "Metaspace" for step in later):
            raise UnfitError("the tokenizer marks spaces twice")
        altered = [token for token in tokens if normalizers and token.get("normalized")]
        for token in tokens:
            content = token["content"]
            # Normalizing may put a space into it, or hide it from the search for greedy tokens.
            is_hidden = token in altered and (is_greedy(token) or not content.isascii())
            if is_hidden or not _is_solid(content):
                raise UnfitError(f"the added token {content!r} may reach across a space")
        self.space: str = metaspace["replacement"]
        self.isolates_lines = later == [_LINES]
        runs = [_sees_runs(step, self.space) for step in normalizers]  # any step may be refused
        self._sees_runs = any(runs)
        line = normalize("\n")
        is_line_apart = self.drops_spaces or (self.isolates_lines and not altered)
        self._cuts_lines = line == " " or (line == "\n" and is_line_apart)
        # What follows an added token begins a text of its own, and may get a space in front.
        endings = [token["content"].encode()[-1] for token in tokens]
        self._ends_word = ~_table_of(bytes([*range(0x21), 0x7F, *endings]) + START)
        scheme = "always" if metaspace.get("add_prefix_space", True) else "never"
        # Whether the attributes above say all that happens to a word once it is normalized.
        self.are_complete = (
            (self.isolates_lines or not later)
            and (not self.drops_spaces or metaspace.get("prepend_scheme", scheme) == "always")
            and not altered
            and all(step["type"] != "Strip" for step in normalizers)
        )

    def starts(self, data: NDArray[np.uint8]) -> NDArray[np.int64]:
        """Of the words in texts that each begin with `START`."""
        places = np.flatnonzero((data == 32) | (data == 10) | (data == START[0]))
        byte, before = data[places], data[places - 1]
        follows_word = self._ends_word[before]
        wide = np.flatnonzero(before > 0x7F)
        clusters = data.take(places[wide] - np.arange(2, _CLUSTER + 1)[:, None], mode="clip")
        follows_word[wide] &= ~_table_of(_MAYBE_BLANK)[clusters].any(axis=0)
        is_start = (byte == 32) & (follows_word if self._sees_runs else before != START[0])
        if self._cuts_lines:
            is_start |= (byte == 10) & follows_word
        return places[np.flatnonzero(is_start | (byte == START[0]))]


def _table_of(members: bytes) -> NDArray[np.bool_]:
    return np.bincount(list(members), minlength=256) > 0


def _is_solid(text: str) -> bool:
    return bool(re.fullmatch(r"\S+", text))


def _sees_runs(step: Json, space: str) -> bool:
    """Whether a normalizer's step depends on all of a run of white space. It may see no more."""
    kind, pattern, content = step["type"], step.get("pattern", {}), step.get("content", "")
    if kind in _LOCAL or (_is_solid(pattern.get("String", "")) and _is_solid(content)):
        return False
    if pattern.get("Regex") in _RUNS and content in (" ", space):
        return True
    if kind == "Strip" and not step["strip_left"]:
        return True
    raise UnfitError(f"the normalizer's {kind} step may reach across a space")
