"""The words of stored ids, found and hashed without decoding any text.

A passage is a few documents that are measured at once, small enough for a processor's cache.

An atom is a part of one token that is all of one kind, with the spaces before it. A table gives
each token's atoms, so that those of a whole passage are one look-up:

    tokens    " Anka"    "ra"    "'ya"        "...\\n"
    atoms     " Anka"    "ra"    "'"  "ya"    "..."  "\\n"

Each atom has a polynomial hash of its letters, in which case and accents do not count. Those
hashes combine, so a word has the same hash however the tokenizer has cut it.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._base.hashing import scrambled, seed_of
from corpusmill._store.table import Bools
from corpusmill._tokenize.spans import MARK, Marks
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._tokenize.tokenizer import Tokenizer

Hashes = NDArray[np.uint64]

# An atom is of one of these kinds. A letter of a script without spaces is an atom by itself.
LETTERS, DIGITS, UNSPACED, SYMBOL, SPACES, NEWLINES = (1 << bit for bit in range(6))
WORD = LETTERS | DIGITS | UNSPACED
BLANK = SPACES | NEWLINES
AFTER_SPACE = 1 << 6  # The atom starts with white space.
ALPHABETIC = 1 << 7  # It is an unspaced letter that stands for a sound, and not for a syllable.

_HAN_AND_KANA = re.compile(
    "[\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af]"
)
_THAI_LAO_BURMESE_AND_KHMER = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
_VARIATION_SELECTORS = range(0xFE00, 0xFE10)
_ACCENTS = dict.fromkeys(range(0x300, 0x370)) | {ord("ı"): "i"}
_BASE = 0x9E3779B97F4A7C15
_MODULUS = 1 << 64
_MAX_JOINED = 1 << 17  # The table forgets its split characters when it has so many.

MAX_TOKENS = 1 << 16
MAX_DOCUMENTS = 1 << 11
_OVERLAP = 256  # The sections of a long document share so many tokens, so no phrase is cut in both.


# These 16 bytes are all that is known of an atom, since a look-up costs a miss of the cache.
ATOM = np.dtype(
    [
        ("hash", "<u8"),
        ("size", "<u2"),  # The hash covers so many letters, and no white space.
        ("symbol", "<u2"),  # This is the last character's code point, up to `LAST_CODE`.
        ("characters", "<u2"),
        ("blanks", "u1"),  # So many of those are white space before a word or a symbol.
        ("flags", "u1"),
    ]
)
Atoms = NDArray[np.void]
LAST_CODE = 0xFFFF


def _running(operation: np.ufunc, values: Hashes) -> Hashes:
    """Accumulate from the operation's identity on, so that there is one more result than values."""
    results = np.empty(len(values) + 1, np.uint64)
    results[0] = operation.identity
    operation.accumulate(values, out=results[1:])
    return results


_POWERS, _INVERSES = (
    _running(np.multiply, np.full(1 << 16, pow(_BASE, sign, _MODULUS), np.uint64))
    for sign in (1, -1)
)


class RunningHash:
    """The polynomial hash of any run of items, from each item's own hash and length."""

    def __init__(self, hashes: Hashes, sizes: NDArray[Any]) -> None:
        sizes = sizes.astype(np.intp)
        self.inverses = _running(np.multiply, _INVERSES.take(sizes))
        self.sums = _running(np.add, hashes * _running(np.multiply, _POWERS.take(sizes))[:-1])

    def of(self, starts: Ints, stops: Ints) -> Hashes:
        return (self.sums.take(stops) - self.sums.take(starts)) * self.inverses.take(starts)


def _kind_of(character: str) -> int:
    code, category = ord(character), unicodedata.category(character)
    if character.isspace():
        return NEWLINES if character == "\n" else SPACES
    # A soft hyphen or a zero-width joiner is part of its word.
    if (category[0] not in "LMN" and category != "Cf") or code in _VARIATION_SELECTORS:
        return SYMBOL
    if _HAN_AND_KANA.match(character):
        return UNSPACED
    if _THAI_LAO_BURMESE_AND_KHMER.match(character):
        return UNSPACED | ALPHABETIC
    return DIGITS if category[0] == "N" else LETTERS


def _folded(character: str) -> str:
    """Drop the case and the accents. All four forms of the Turkish i become one."""
    if character.isspace() or unicodedata.category(character) == "Cf":
        return ""
    return unicodedata.normalize("NFKD", character).casefold().translate(_ACCENTS)


@lru_cache(1 << 16)
def _character_facts(code: int) -> tuple[int, ...]:
    character = chr(code)
    kind, folded = _kind_of(character), _folded(character)
    value = 0
    for letter in reversed(folded):
        value = (value * _BASE + seed_of(ord(letter))) % _MODULUS
    return kind, len(folded), value


def atoms_of(texts: list[str]) -> tuple[Atoms, Ints]:
    """Split texts, none of which is empty. Return the atoms, and how many each text has."""
    codes = np.frombuffer("".join(texts).encode("utf-32-le", "replace"), np.uint32)
    text_borders = offsets(np.fromiter(map(len, texts), np.int64, len(texts)))
    distinct = np.unique(codes)
    rows = np.searchsorted(distinct, codes)
    facts = np.array([_character_facts(code) for code in distinct.tolist()], np.uint64)
    kinds, sizes, hashes = facts.T.take(rows, axis=1)
    kinds, sizes = kinds.astype(np.uint8), sizes.view(np.int64)

    kind, previous = kinds[1:], kinds[:-1]
    is_border = np.ones(len(codes) + 1, bool)
    is_other_symbol = (kind == SYMBOL) & (codes[1:] != codes[:-1])
    is_border[1:-1] = (kind != previous) | (kind & UNSPACED > 0) | is_other_symbol
    is_border[1:-1] &= (previous != SPACES) | (kind == NEWLINES)
    is_border[text_borders] = True
    borders = np.flatnonzero(is_border)
    starts, stops = borders[:-1], borders[1:]

    flags = kinds[stops - 1] | np.where(kinds[starts] == SPACES, AFTER_SPACE, 0).astype(np.uint8)
    atoms = np.empty(len(starts), ATOM)
    atoms["flags"] = flags
    atoms["hash"] = RunningHash(hashes, sizes).of(starts, stops)
    atoms["size"] = np.diff(offsets(sizes)[borders])
    atoms["symbol"] = codes[stops - 1].clip(max=LAST_CODE)
    atoms["characters"] = stops - starts
    atoms["blanks"] = np.diff(offsets(kinds == SPACES)[borders])
    return atoms, np.diff(np.searchsorted(borders, text_borders))


def hashes_of(words: list[str]) -> Hashes:
    """Hash whole words as a passage's words are hashed."""
    atoms, counts = atoms_of(words)
    borders = offsets(counts)
    return RunningHash(atoms["hash"], atoms["size"]).of(borders[:-1], borders[1:])


class AtomTable:
    """The atoms of each token of one tokenizer.

    Byte-level BPE spreads a rare character over several tokens. Each such run of tokens is entered
    as a token of its own when it is first met.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        texts, info = TokenTexts(tokenizer), tokenizer.info
        self.keeps_spaces = texts.keeps_spaces
        self.token_bytes = list(map(texts.bytes_of, range(info.vocab_size)))
        for id in info.markers:
            self.token_bytes[id] = b"\n"
        self.gap = len(self.token_bytes)  # This further token stands for text that is left out.
        self.token_bytes.append(b"\n")
        # GPT-2 names an unknown token, which is its EOS and stands for no text.
        self.unknown = -1 if info.roles.get("unk") == info.eos else info.roles.get("unk", -1)
        if self.unknown >= 0:
            self.token_bytes[self.unknown] = " \ufffd".encode()
        self._continues = np.array([b"\x80" <= data < b"\xc0" for data in self.token_bytes])
        self.token_sizes = np.fromiter(map(len, self.token_bytes), np.int32)
        self._forget_joined()

    def _forget_joined(self) -> None:
        self._atoms, counts = atoms_of(list(map(_text, self.token_bytes)))
        self._nothing = len(counts)  # This further token has no atoms.
        # A token's atoms lie between two of these.
        self._borders = offsets(np.append(counts, 0)).astype(np.int32)
        self._joined: dict[int, int] = {}

    def decode(self, ids: NDArray[Any]) -> str:
        """Return the text, with a line break for each special token."""
        return b"".join(map(self.token_bytes.__getitem__, ids.tolist())).decode(errors="ignore")

    def look_up(self, ids: NDArray[Any], borders: Ints) -> tuple[Atoms, Ints]:
        """Return the atoms of documents, and the documents' borders among them."""
        tokens = self._with_joined(ids.astype(np.intp), borders)
        firsts = self._borders.take(tokens)
        counts = self._borders[1:].take(tokens) - firsts
        starts = offsets(counts)
        rows = np.repeat(firsts - starts[:-1], counts)
        rows += np.arange(len(rows))
        return self._atoms.take(rows), starts[borders]

    def _with_joined(self, tokens: Ints, borders: Ints) -> Ints:
        """Replace each run of tokens that share characters with one token and then `_nothing`s."""
        continues = self._continues.take(tokens)
        continues[borders[:-1]] = False
        if not continues.any():
            return tokens
        if len(self._joined) > _MAX_JOINED:
            self._forget_joined()
        is_in_run = continues.copy()
        is_in_run[:-1] |= continues[1:]
        places = np.flatnonzero(is_in_run)
        heads = np.flatnonzero(~continues[places])
        sizes = np.diff(heads, append=len(places))
        steps = np.arange(len(places)) - np.repeat(heads, sizes)
        keys = np.add.reduceat(
            scrambled((tokens[places] + (steps << 32)).view(np.uint64), 0), heads
        )
        distinct, examples, inverse = np.unique(keys, return_index=True, return_inverse=True)
        new = {}
        for key, example in zip(distinct.tolist(), examples.tolist(), strict=True):
            if key not in self._joined:
                run = tokens[places[heads[example]] :][: sizes[example]].tolist()
                new[key] = _text(b"".join(self.token_bytes[id] for id in run))
        if new:
            self._enter(new)
        tokens[places] = self._nothing
        tokens[places[heads]] = np.array([self._joined[key] for key in distinct.tolist()])[inverse]
        return tokens

    def _enter(self, texts: dict[int, str]) -> None:
        first_token = self._nothing + 1 + len(self._joined)
        self._joined.update((key, token) for token, key in enumerate(texts, first_token))
        atoms, counts = atoms_of(list(texts.values()))
        first_atom = int(self._borders[first_token])
        self._borders = _written(self._borders, first_token, first_atom + offsets(counts))
        self._atoms = _written(self._atoms, first_atom, atoms)


def _written(array: Any, start: int, values: Any) -> Any:
    """Write into an array, or into a longer copy with room to spare."""
    if start + len(values) > len(array):
        array = np.resize(array, (start + len(values)) * 5 // 4)
    array[start : start + len(values)] = values
    return array


def _text(data: bytes) -> str:
    return data.decode(errors="replace") or " "


def mixed(hashes: Hashes) -> Hashes:
    """Make the high bits depend on all the others, in place."""
    hashes ^= hashes >> np.uint64(32)
    hashes *= np.uint64(0x94D049BB133111EB)
    return hashes


class Words:
    """The words of a passage, without its punctuation. An unspaced letter counts as a word."""

    def __init__(self, passage: "Passage") -> None:
        flags = passage.flags
        is_word = flags & WORD > 0
        may_continue = flags & (AFTER_SPACE | UNSPACED) == 0
        may_continue[1:] &= flags[:-1] & (LETTERS | DIGITS) > 0
        may_continue[passage.atom_borders[:-1]] = False
        self.starts = np.flatnonzero(is_word & ~may_continue)  # These count atoms.
        self.borders = np.searchsorted(self.starts, passage.atom_borders)
        self.counts = np.diff(self.borders)
        running = RunningHash(passage.atoms["hash"] * is_word, passage.atoms["size"] * is_word)
        self._sums = running.sums.take(np.append(self.starts, len(flags)))
        self._inverses = running.inverses.take(self.starts)

    def __len__(self) -> int:
        return len(self.starts)

    def ngrams(self, n: int) -> Hashes:
        """Hash every run of n words. Those at `crossing(n)` reach into the next document."""
        return mixed(
            (self._sums[n:] - self._sums[:-n]) * self._inverses[: max(0, len(self) - n + 1)]
        )

    def crossing(self, n: int) -> Ints:
        starts = (self.borders[1:, None] - np.arange(1, n)).ravel()
        return starts[(starts >= 0) & (starts <= len(self) - n)]

    def phrases(self, starts: Ints, stops: Ints) -> Hashes:
        """Hash runs of at least one word, as `ngrams` does."""
        return mixed((self._sums[stops] - self._sums[starts]) * self._inverses[starts])

    def document_of(self, words: Ints) -> Ints:
        return np.searchsorted(self.borders, words, "right") - 1


class Passage:
    """Whole documents with up to `MAX_TOKENS` together, or a single one that may be longer."""

    def __init__(
        self, table: AtomTable, ids: NDArray[Any], borders: Ints, marks: Marks | None = None
    ) -> None:
        self.table, self.ids, self.borders = table, ids, borders
        self.marks = marks or Marks(np.zeros(len(self), np.int64), np.empty(0, MARK))

    def __len__(self) -> int:
        return len(self.borders) - 1

    def sections(self) -> Iterator["Passage"]:
        """Yield the passage or, if it is one long document, its overlapping parts."""
        if len(self.ids) <= MAX_TOKENS:
            yield self
            return
        for start in range(0, len(self.ids) - _OVERLAP, MAX_TOKENS - _OVERLAP):
            ids = self.ids[start : start + MAX_TOKENS]
            yield Passage(self.table, ids, np.array([0, len(ids)]))

    @cached_property
    def _looked_up(self) -> tuple[Atoms, Ints]:
        return self.table.look_up(self.ids, self.borders)

    @property
    def atoms(self) -> Atoms:
        return self._looked_up[0]

    @property
    def atom_borders(self) -> Ints:
        return self._looked_up[1]

    @cached_property
    def flags(self) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.atoms["flags"])

    @cached_property
    def words(self) -> Words:
        return Words(self)


def passages_of(
    table: AtomTable,
    ids: NDArray[Any],
    borders: Ints,
    read_marks: Callable[[int, int], Marks] | None = None,
) -> Iterator[Passage]:
    """Divide documents, none of which is empty, into passages."""
    first = 0
    while first < len(borders) - 1:
        fitting = int(np.searchsorted(borders, borders[first] + MAX_TOKENS, "right")) - 1
        stop = min(max(fitting, first + 1), first + MAX_DOCUMENTS)
        own = borders[first : stop + 1]
        marks = read_marks(first, stop) if read_marks else None
        yield Passage(table, ids[own[0] : own[-1]], own - own[0], marks)
        first = stop


def totals(values: NDArray[Any] | Bools, borders: Ints) -> Ints:
    """Add up whole numbers between each border and the next."""
    return np.diff(offsets(values).take(borders))
