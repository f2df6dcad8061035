"""Documents to ids and marks, on the fastest engine that is exact for the tokenizer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, repeat
from typing import NamedTuple

import msgspec
import numpy as np

from corpusmill._encode import borders, pieces
from corpusmill._encode.borders import Ints
from corpusmill._encode.canonical import Json
from corpusmill._encode.checked import CheckedEngine, UnfitError
from corpusmill._encode.engines import REFERENCE, Encoded, Located, Reference, fast_engine_for
from corpusmill._encode.spans import FRAME, Document, Ids, Marked, Marks, Style, texts_of
from corpusmill._encode.tokenizer import TokenizerInfo

SPECIAL_TEXT = "special-token-text"
_FIRST_ONLY = b'"prepend_scheme":"first"'


class Cut(NamedTuple):
    """A document in parts small enough to encode, and the spans that each part is made of."""

    parts: list[bytes | Ids]
    sizes: list[list[int]]  # in bytes; empty for a plain document
    styles: list[Style]
    later: list[int]  # the parts that follow a marker
    flags: int = 0


class Encoder:
    def __init__(self, info: TokenizerInfo, json: bytes, parse_special: bool, fast: bool) -> None:
        spec = msgspec.json.decode(json, type=Json)
        self._info, self._json, self._parse_special = info, json, parse_special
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
        self._knows_start = _FIRST_ONLY in msgspec.json.encode(spec.get("pre_tokenizer"))
        # Grouped by first character, which `in` finds far faster than a pattern does.
        groups = defaultdict(list)
        for token in self.added_tokens:
            if token.get("special") and not parse_special:
                groups[token["content"][0]].append(re.escape(token["content"]))
        self._special = [(first, re.compile("|".join(all_))) for first, all_ in groups.items()]

    @cached_property
    def _bytes(self) -> borders.ByteLengths:
        return borders.ByteLengths(msgspec.json.decode(self._json), self._info.vocab_size)

    @cached_property
    def _after_marker(self) -> Reference:
        """Llama 2's tokenizer and its like put a space before a text, but not after a marker."""
        json = self._json.replace(_FIRST_ONLY, b'"prepend_scheme":"never"')
        return Reference(msgspec.json.decode(json), json, self._parse_special)

    def holds_special_text(self, document: Document) -> bool:
        text = document if isinstance(document, str) else "\n".join(texts_of(document))
        return any(first in text and pattern.search(text) for first, pattern in self._special)

    def cut(self, document: Document, longest: int) -> Cut:
        if isinstance(document, Marked):
            return self._cut_marked(document, longest)
        if not isinstance(document, str):
            return Cut([document], [], [], [])
        if len(document) <= 2 * pieces.PIECE:
            return Cut([document.encode()], [], [], [])
        ranges = pieces.cut(document, self.reference, longest)
        return Cut([document[start:stop].encode() for start, stop in ranges], [], [], [])

    def _cut_marked(self, document: Marked, longest: int) -> Cut:
        cut = Cut([], [], [], [], document.flags)
        texts: list[bytes] = []
        styles: list[Style] = []
        sequence, is_later = 0, False

        def close() -> None:
            if is_later:
                cut.later.append(len(cut.parts))
            whole = b"".join(texts)
            if len(whole) <= 2 * pieces.PIECE:
                cut.parts.append(whole)
                cut.sizes.append(list(map(len, texts)))
                cut.styles.extend(styles)
            else:
                for part, spans in self._long_parts(texts, longest):
                    cut.parts.append(part)
                    cut.sizes.append([size for size, _ in spans])
                    cut.styles.extend(styles[number] for _, number in spans)
            texts.clear()
            styles.clear()

        for span, style in document.spans:
            if style.sequence != sequence:
                if texts:
                    close()
                sequence, is_later = style.sequence, False
            if isinstance(span, str):
                if span:
                    texts.append(span.encode())
                    styles.append(style)
                continue
            if texts:
                close()
            is_later = self._knows_start and style.claim != FRAME.claim
            if len(span):
                cut.parts.append(span)
                cut.sizes.append([len(span)])
                cut.styles.append(style)
        if texts:
            close()
        return cut

    def _long_parts(
        self, texts: list[bytes], longest: int
    ) -> Iterator[tuple[bytes, list[tuple[int, int]]]]:
        """Each part, with the size and number of every span in it."""
        spans = [text.decode() for text in texts]
        whole, ends = "".join(spans), list(accumulate(map(len, spans)))
        for start, stop in pieces.cut(whole, self.reference, longest):
            shares = (
                (whole[max(start, end - len(span)) : min(stop, end)], number)
                for number, (span, end) in enumerate(zip(spans, ends, strict=True))
            )
            yield whole[start:stop].encode(), [(len(t.encode()), n) for t, n in shares if t]

    def encode(self, cuts: Sequence[Cut]) -> tuple[Encoded, Marks | None]:
        """The documents' ids and lengths, and their marks if any has some."""
        parts = [part for cut in cuts for part in cut.parts]
        firsts = [0, *accumulate(len(cut.parts) for cut in cuts)]
        if not any(cut.sizes for cut in cuts):
            return _joined(self._encode(parts), firsts), None
        sizes = [sizes for cut in cuts for sizes in cut.sizes or [[0]] * len(cut.parts)]
        later = {first + i for first, cut in zip(firsts, cuts, strict=False) for i in cut.later}
        located: dict[int, Located] = {}
        for number, part in enumerate(parts):
            if isinstance(part, bytes):
                if number in later:
                    located[number] = self._after_marker.locate(part)
                elif len(sizes[number]) > 1 and not self._bytes.suit(part):
                    located[number] = self.reference.locate(part)
        encoded = self._encode([located[i].ids if i in located else p for i, p in enumerate(parts)])
        numbers: dict[Style | None, int] = {None: -1}
        styles = np.array(
            [
                numbers.setdefault(style, len(numbers) - 1)
                for cut in cuts
                for style in cut.styles or repeat(None, len(cut.parts))
            ]
        )
        table = [style for style in numbers if style is not None]
        counts = np.fromiter(map(len, sizes), np.int64, len(sizes))
        flat = np.array([size for part in sizes for size in part], np.int64)
        spans = self._overlaps(encoded, parts, counts, flat, located)
        claims = np.array([max(style.claim, 0) for style in table])[styles]
        documents = np.repeat(np.repeat(np.arange(len(cuts)), np.diff(firsts)), counts)
        lengths, flags = borders.share_out(*spans, claims), [cut.flags for cut in cuts]
        return _joined(encoded, firsts), borders.marks_of(lengths, styles, documents, table, flags)

    def _encode(self, parts: Sequence[bytes | Ids]) -> Encoded:
        texts = [part for part in parts if isinstance(part, bytes)]
        encoded = (self.fast or self.reference).encode(texts)
        if len(texts) == len(parts):
            return encoded
        arrays = iter(encoded.split())
        return Encoded.of([next(arrays) if isinstance(part, bytes) else part for part in parts])

    def _overlaps(
        self,
        encoded: Encoded,
        parts: Sequence[bytes | Ids],
        counts: Ints,
        sizes: Ints,
        located: dict[int, Located],
    ) -> tuple[Ints, Ints]:
        """The tokens that each span overlaps. `counts` tells how many spans each part has."""
        edges = np.concatenate([[0], np.cumsum(self._bytes.of_id[encoded.ids], dtype=np.int64)])
        tokens = np.concatenate([[0], np.cumsum(encoded.lengths)])
        spans = np.concatenate([[0], np.cumsum(counts)])
        before = np.concatenate([[0], np.cumsum(sizes)])
        within = before[:-1] - np.repeat(before[spans[:-1]], counts)
        starts = np.repeat(edges[tokens[:-1]], counts) + within
        ends = starts + sizes
        ends[spans[1:] - 1] = edges[tokens[1:]]
        firsts, stops = borders.overlapped(edges[:-1], edges[1:], starts, ends)
        # A space put in front, a byte that the vocabulary lacks: the lengths do not add up.
        is_off = (counts > 1) & (np.diff(edges[tokens]) != np.diff(before[spans]))
        for number in {*np.flatnonzero(is_off).tolist(), *located}:
            part, its = parts[number], slice(spans[number], spans[number + 1])
            assert isinstance(part, bytes)
            found = located.get(number) or self.reference.locate(part)
            inside = borders.overlapped(
                found.starts, found.ends, within[its], within[its] + sizes[its]
            )
            firsts[its], stops[its] = (tokens[number] + side for side in inside)
        return firsts, stops


def _joined(parts: Encoded, firsts: list[int]) -> Encoded:
    return Encoded(parts.ids, np.diff(np.concatenate([[0], np.cumsum(parts.lengths)])[firsts]))
