"""Fill-in-the-middle (Bavarian et al., 2022): a piece is split in three, and its middle goes last.

With the prefix "a b", the middle "c" and the suffix "d e", the piece takes one of two orders:

    PRE a b SUF d e MID c       PSM: prefix, suffix, middle
    PRE SUF d e MID a b c       SPM: suffix, prefix, middle

The plan says which documents are rearranged and leaves room for the three markers. The split points
and the order are drawn when a row is read, so they differ in every epoch.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import draws
from corpusmill._rows.settings import DocumentSettings
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary

MARKER_COUNT = 3

# Published tokenizers use these markers. One that has none of the sets gets the first.
_KNOWN_MARKERS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
]
_PRE, _SUF, _MID = -1, -2, -3  # These stand for the markers among the places of stored tokens.


class Fim(NamedTuple):
    """The settings of fill-in-the-middle, with its markers resolved to ids."""

    rate: float  # This share of the documents is rearranged.
    spm_rate: float  # This share of their pieces puts the suffix first.
    markers: tuple[int, ...]  # These are the ids of PRE, SUF and MID.
    added: tuple[str, ...] = ()  # The tokenizer lacks these markers, so they take the next ids.

    @classmethod
    def of(cls, tokenizer: Tokenizer, settings: DocumentSettings) -> "Fim":
        ids = vocabulary(msgspec.json.decode(tokenizer.json))
        if settings.fim_token and len(set(settings.fim_token)) != MARKER_COUNT:
            raise CorpusmillError(
                "--fim-token is needed three times: for the prefix, the suffix and the middle."
            )
        present = (names for names in _KNOWN_MARKERS if ids.keys() >= set(names))
        names = settings.fim_token or next(present, _KNOWN_MARKERS[0])
        added = tuple(name for name in names if name not in ids)
        ids |= {name: id for id, name in enumerate(added, start=tokenizer.info.vocab_size)}
        markers = tuple(ids[name] for name in names)
        return cls(settings.fim_rate, settings.fim_spm_rate, markers, added)

    def rearrange(self, tokens: NDArray[Any], places: Ints, *key: object) -> tuple[Ints, Ints]:
        """Return a piece's tokens and their places in the new order, with the markers put in.

        A marker's place is negative. `key` decides the split points and the order.
        """
        first_draw, second_draw, order_draw = draws(3, "fim", *key).tolist()
        split_points = sorted(draw % (len(tokens) + 1) for draw in (first_draw, second_draw))
        prefix, middle, suffix = np.split(np.arange(len(tokens)), split_points)
        if order_draw < self.spm_rate * 2**64:
            order = np.concatenate([[_PRE, _SUF], suffix, [_MID], prefix, middle])
        else:
            order = np.concatenate([[_PRE], prefix, [_SUF], suffix, [_MID], middle])
        # The markers are appended in reverse, so that -1, -2 and -3 index them from the end.
        return (
            np.concatenate([tokens, self.markers[::-1]])[order],
            np.concatenate([places, [_MID, _SUF, _PRE]])[order],
        )
