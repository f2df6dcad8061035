"""The special tokens that an objective puts around documents and their pieces."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._encode.tokenizer import TokenizerInfo
from corpusmill._rows.settings import Objective
from corpusmill._store.table import Table


class Framing(NamedTuple):
    head: list[int]
    tail: list[int]
    each_piece: bool  # else once around the whole document

    @classmethod
    def of(cls, tokenizer: TokenizerInfo, objective: Objective) -> "Framing":
        if objective == "mlm":
            if "mask" not in tokenizer.roles:
                raise CorpusmillError(
                    f"The tokenizer {tokenizer.name} has no mask token, as a masked model needs. "
                    "Prepare the corpus with one such as google-bert/bert-base-cased, "
                    'or with --add-token "[MASK]".'
                )
            return cls(tokenizer.prefix, tokenizer.suffix, each_piece=True)
        if tokenizer.eos is None:
            raise tokenizer.lacks_eos()
        return cls(tokenizer.prefix, [tokenizer.eos], each_piece=False)

    def found_in(self, table: Table) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which documents have the head and the tail already, so that none is doubled."""
        has_head = table.first_ids == (self.head[0] if len(self.head) == 1 else -1)
        has_tail = table.last_ids == (self.tail[0] if len(self.tail) == 1 else -1)
        return has_head, has_tail & (table.lengths > has_head)
