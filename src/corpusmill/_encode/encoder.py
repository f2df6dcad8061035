"""Documents to ids, on the fastest engine that is exact for the tokenizer."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._encode import pieces
from corpusmill._encode.canonical import Json
from corpusmill._encode.checked import CheckedEngine, UnfitError
from corpusmill._encode.engines import REFERENCE, Encoded, Reference, fast_engine_for
from corpusmill._encode.tokenizer import TokenizerInfo

SPECIAL_TEXT = "special-token-text"

# Text still to encode, or ids that are already known.
Part = bytes | NDArray[np.uint32]


class Encoder:
    def __init__(self, info: TokenizerInfo, json: bytes, parse_special: bool, fast: bool) -> None:
        spec = msgspec.json.decode(json, type=Json)
        self.added_tokens: list[Json] = spec["added_tokens"]
        self.reference = Reference(spec, json, parse_special)
        self.fast: CheckedEngine | None = None
        self.note = ""
        if fast and (kind := fast_engine_for(info.kind)):
            try:
                self.fast = CheckedEngine(kind, self.reference, spec, info.digest, parse_special)
            except UnfitError as error:
                self.note = (
                    f"{kind.name} is not used for this tokenizer, because {error}. "
                    "The reference engine gives the right ids, more slowly."
                )
        self.engine = self.fast.name if self.fast else REFERENCE
        # Grouped by first character, which `in` finds far faster than a pattern does.
        groups = defaultdict(list)
        for token in self.added_tokens:
            if token.get("special") and not parse_special:
                groups[token["content"][0]].append(re.escape(token["content"]))
        self._special = [(first, re.compile("|".join(all_))) for first, all_ in groups.items()]

    def parts(self, document: Sequence[str | NDArray[np.uint32]], longest: int) -> list[Part]:
        """A document in parts small enough to encode."""
        parts: list[Part] = []
        for span in document:
            if not isinstance(span, str):
                parts.append(span)
            elif len(span) <= 2 * pieces.PIECE:
                parts.append(span.encode())
            else:
                parts += map(str.encode, pieces.cut(span, self.reference, longest))
        return parts

    def notice(self, document: Sequence[object], noticed: Counter[str]) -> None:
        for span in document:
            if isinstance(span, str):
                for first, pattern in self._special:
                    if first in span and pattern.search(span):
                        noticed[SPECIAL_TEXT] += 1
                        return

    def encode(self, parts: Sequence[Part]) -> Encoded:
        texts = [part for part in parts if isinstance(part, bytes)]
        encoded = (self.fast or self.reference).encode(texts)
        if len(texts) == len(parts):
            return encoded
        arrays = iter(encoded.split())
        return Encoded.of([next(arrays) if isinstance(part, bytes) else part for part in parts])
