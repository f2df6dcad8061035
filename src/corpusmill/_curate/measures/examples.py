"""The parts of examples, such as their answers, each as a passage that can be measured.

A plain document is all answer.
"""

from functools import cached_property

import numpy as np

from corpusmill._base.arrays import offsets
from corpusmill._curate.measures.words import Passage, totals
from corpusmill._store.table import Bools, with_plain_marks
from corpusmill._tokenize.spans import CONTENT, IMAGE, name_hash

SHORT_ANSWER_BYTES = 200
_SYSTEM_ROLES = [name_hash("system"), name_hash("developer")]


class Examples:
    """A passage's documents, seen through their marks."""

    def __init__(self, passage: Passage) -> None:
        self._passage = passage
        self._counts, self._marks = with_plain_marks(passage.marks, np.diff(passage.borders))
        self._is_content = self._marks["flags"] & CONTENT > 0
        self._is_answer = self._is_content & (self._marks["weight"] != 0)

    def answers(self, is_rejected: bool = False) -> Passage:
        """The record's text that is trained on. What is no preference pair has both sides alike."""
        is_second = self._marks["sequence"] > 0
        is_pair = np.repeat(self._have(is_second), self._counts)
        return self._only(self._is_answer & (is_second == (is_pair & is_rejected)))

    def all_but_answers(self) -> Passage:
        return self._only(~self._is_answer)

    def own_text(self) -> Passage:
        """The questions and the answers, without a system prompt or a template's words."""
        return self._only(self._is_content & ~np.isin(self._marks["name"], _SYSTEM_ROLES))

    @cached_property
    def have_short_answers(self) -> Bools:
        """Tell which documents have no answer that says much by itself."""
        passage = self._passage
        sizes = totals(passage.table.token_sizes.take(passage.ids), offsets(self._marks["length"]))
        return ~self._have(self._is_answer & (sizes >= SHORT_ANSWER_BYTES))

    @property
    def have_images(self) -> Bools:
        return self._have(self._marks["flags"] & IMAGE > 0)

    def _have(self, is_such_a_mark: Bools) -> Bools:
        return totals(is_such_a_mark, offsets(self._counts)) > 0

    def _only(self, is_wanted: Bools) -> Passage:
        """Each stretch that is left out becomes a line break, so no document is left empty."""
        passage = self._passage
        is_shown = np.repeat(is_wanted, self._marks["length"])
        is_left = is_shown.copy()
        is_left[1:] |= is_shown[:-1]
        is_left[passage.borders[:-1]] = True
        ids = passage.ids[is_left].astype(np.int32)
        ids[~is_shown[is_left]] = passage.table.gap
        return Passage(passage.table, ids, offsets(totals(is_left, passage.borders)))
