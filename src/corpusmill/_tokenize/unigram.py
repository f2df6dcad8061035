"""The fast engine for Unigram tokenizers. It splits texts into words, and encodes each word once.

A word starts with the white space before it, or with `_TEXT_START` (shown as ^) if it starts a
text. For the texts "a cat" and "a cat sat":

    words      "^a"   " cat"   "^a"   " cat"   " sat"
    numbers    0      1        0      1        2

Only the three new words are encoded: " cat" and " sat" by `Viterbi`, and "^a" by the reference,
which knows what a tokenizer does at the start of a text. All ids are then gathered by number.
Text without spaces has few repeated words, and gains only from the search.

The reference also encodes, once, a word with an added token, of over 2 kB, or with two splits that
nearly tie. It encodes each new word of a tokenizer with `Strip`, normalized added tokens or further
splitting steps. It takes the whole text if `WordSplitter` refuses the tokenizer, or if --memory
has no room for the words.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.units import MB
from corpusmill._tokenize.adapting import (
    depends_on_neighbours,
    hide_special_tokens,
    matched_tokens,
)
from corpusmill._tokenize.canonical import Json, steps_of
from corpusmill._tokenize.engines import (
    Encoded,
    Reference,
    UnsupportedTokenizerError,
    gather,
    in_batches,
)
from corpusmill._tokenize.hard_strings import character_test_text
from corpusmill._tokenize.viterbi import SEPARATOR, PreTokenizer, Viterbi

_TEXT_START = b"\xff"  # This byte never occurs in UTF-8.

_ISOLATE_NEWLINES = {
    "type": "Split",
    "pattern": {"String": "\n"},
    "behavior": "Isolated",
    "invert": False,
}
# These normalizers change a character, with its combining marks, whatever stands beside it.
_CONTEXT_FREE = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "Precompiled"}
_REPEATED_SPACE_PATTERNS = {" {2,}", " +", r"\s+"}
# Unicode's spaces and invisible characters start with these bytes, as do some others.
_BLANK_FIRST_BYTES = b"\xc2\xe1\xe2\xe3\xef"
# The Precompiled normalizer may replace a character together with its marks, up to this size.
_MAX_CLUSTER_BYTES = 5

_MAX_CACHE_BYTES = 50 * MB
_BYTES_PER_ENTRY = 130  # Python needs this much for each cached word, beyond its text and ids.
# The working arrays take a multiple of these two sizes.
_TEXT_BATCH_BYTES = 1 << 18
_WORD_BATCH_BYTES = 1 << 17
_MAX_WORD_BYTES = 1 << 11  # The search takes a step for each character of its longest word.
_RECENT_BITS = 18  # The table of recent words has 2 to this power rows.
_LOW_BYTE_MASKS = np.array([(1 << 8 * n) - 1 for n in range(9)], np.uint64)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class WordSplitter:
    """Finds the places where a text can be split into words without changing an id.

    These are the places where the pre-tokenizer splits anyway and the normalizer does not look
    across. A tokenizer for which that cannot be shown raises `UnsupportedTokenizerError`.
    """

    def __init__(self, spec: Json, tokens: list[Json], normalize: Callable[[str], str]) -> None:
        """`tokens` are the added tokens that are searched for in a text."""
        drops_white_space, metaspace, later_steps = _split_at_metaspace(spec)
        normalizers = steps_of(spec.get("normalizer"))
        normalized_tokens = [token for token in tokens if normalizers and token.get("normalized")]
        for token in tokens:
            _check_within_one_word(token, is_normalized=token in normalized_tokens)
        space = metaspace["replacement"]
        isolates_newlines = later_steps == [_ISOLATE_NEWLINES]

        # Look at every step, and not only up to the first hit, since any of them may be refused.
        sees_repeats = [_sees_repeated_spaces(step, space) for step in normalizers]
        self._keeps_spaces_together = any(sees_repeats)
        newline = normalize("\n")
        newline_stands_alone = drops_white_space or (isolates_newlines and not normalized_tokens)
        self._splits_at_newlines = newline == " " or (newline == "\n" and newline_stands_alone)
        # White space and control characters do not end a word. Nor does an added token, because
        # what follows it is treated as a new text, and may get a space in front.
        token_endings = [token["content"].encode()[-1] for token in tokens]
        self._can_end_word = ~_byte_set(bytes([*range(0x21), 0x7F, *token_endings]) + _TEXT_START)

        default_scheme = "always" if metaspace.get("add_prefix_space", True) else "never"
        always_prepends = metaspace.get("prepend_scheme", default_scheme) == "always"
        # This stays None if more happens to a word than `Viterbi` can do.
        self.pre_tokenizer: PreTokenizer | None = None
        if (
            (isolates_newlines or not later_steps)
            and (always_prepends or not drops_white_space)
            and not normalized_tokens
            and all(step["type"] != "Strip" for step in normalizers)
        ):
            self.pre_tokenizer = PreTokenizer(space, drops_white_space, isolates_newlines)

    def word_starts(self, data: NDArray[np.uint8]) -> Ints:
        """Return where the words start, in joined texts that each begin with `_TEXT_START`."""
        text_start, space, newline = _TEXT_START[0], ord(" "), ord("\n")
        positions = np.flatnonzero((data == space) | (data == newline) | (data == text_start))
        byte, previous = data[positions], data[positions - 1]
        follows_word = self._can_end_word[previous]
        # A character that may be blank ends no word either, with or without combining marks.
        non_ascii = np.flatnonzero(previous > 0x7F)
        distances = np.arange(2, _MAX_CLUSTER_BYTES + 1)[:, None]
        clusters = data.take(positions[non_ascii] - distances, mode="clip")
        follows_word[non_ascii] &= ~_byte_set(_BLANK_FIRST_BYTES)[clusters].any(axis=0)

        may_split = follows_word if self._keeps_spaces_together else previous != text_start
        is_start = (byte == space) & may_split
        if self._splits_at_newlines:
            is_start |= (byte == newline) & follows_word
        return positions[np.flatnonzero(is_start | (byte == text_start))]


def _split_at_metaspace(spec: Json) -> tuple[bool, Json, list[Json]]:
    """Return whether WhitespaceSplit comes first, the Metaspace step, and the steps after it."""
    steps = steps_of(spec.get("pre_tokenizer"))
    drops_white_space = bool(steps) and steps[0]["type"] == "WhitespaceSplit"
    if drops_white_space:
        steps = steps[1:]
    if not steps or steps[0]["type"] != "Metaspace" or not steps[0].get("split", True):
        raise UnsupportedTokenizerError("the tokenizer does not split the text at spaces")
    metaspace, *later_steps = steps
    # Later steps see one word at a time, which is safe unless they ask whether it starts the text.
    if any(step["type"] == "Metaspace" for step in later_steps):
        raise UnsupportedTokenizerError("the tokenizer marks spaces twice")
    return drops_white_space, metaspace, later_steps


def _check_within_one_word(token: Json, is_normalized: bool) -> None:
    """Refuse an added token that might match across the border between two words."""
    content = token["content"]
    # Normalizing may put a space into a token, or hide it from the search for unsupported strings.
    is_unpredictable = is_normalized and (depends_on_neighbours(token) or not content.isascii())
    if is_unpredictable or not _is_one_word(content):
        raise UnsupportedTokenizerError(f"the added token {content!r} may reach across a space")


def _sees_repeated_spaces(step: Json, space: str) -> bool:
    """Say whether a normalizer's step must see consecutive white space together.

    A step that might look any further, from one word into the next, is refused.
    """
    kind, pattern, content = step["type"], step.get("pattern", {}), step.get("content", "")
    if kind in _CONTEXT_FREE or (_is_one_word(pattern.get("String", "")) and _is_one_word(content)):
        return False
    if pattern.get("Regex") in _REPEATED_SPACE_PATTERNS and content in (" ", space):
        return True
    if kind == "Strip" and not step["strip_left"]:
        return True
    raise UnsupportedTokenizerError(f"the normalizer's {kind} step may reach across a space")


def _is_one_word(text: str) -> bool:
    return bool(re.fullmatch(r"\S+", text))


def _byte_set(members: bytes) -> NDArray[np.bool_]:
    """Return a table that says, for each of the 256 bytes, whether it is among `members`."""
    return np.bincount(list(members), minlength=256) > 0


class WordCache:
    """The `Engine` for Unigram. It remembers the ids of 50 MB of words, and then starts again."""

    name = "wordcache"
    library = "tokenizers"
    memory = 90 * MB

    def __init__(self, spec: Json, parse_special: bool, reference: Reference) -> None:
        if spec["model"].get("unk_id") is None:
            raise UnsupportedTokenizerError("the tokenizer has no unknown token to be checked with")
        tokens = matched_tokens(spec, parse_special)
        self._reference = reference
        self._splitter = WordSplitter(spec, tokens, reference.normalize)
        self.unsupported_strings = [
            token["content"].encode() for token in tokens if depends_on_neighbours(token)
        ]
        # `Viterbi` cannot encode a word that holds one of these.
        unusual = [_TEXT_START, SEPARATOR.encode(), *(t["content"].encode() for t in tokens)]
        self._is_unusual = re.compile(b"|".join(map(re.escape, unusual))).search
        self._viterbi = None
        if self._splitter.pre_tokenizer:
            model = (spec if parse_special else hide_special_tokens(spec))["model"]
            self._viterbi = Viterbi(model, self._splitter.pre_tokenizer, reference.normalize)

    @staticmethod
    def test_text(code_point: int) -> bytes:
        """Also put the character before each kind of split.

        A normalizer may drop it there, or join it to the white space.
        """
        c = chr(code_point)
        return f"{c}\nx {c} ".encode() + character_test_text(code_point)

    def reset(self) -> None:
        # Looking up a new word gives it the next number.
        self._word_numbers: dict[bytes, int] = defaultdict(count().__next__)
        # The ids of word n are `_ids[_id_offsets[n] : _id_offsets[n + 1]]`.
        self._ids = array("I")
        self._id_offsets = array("q", [0])
        self._recent = np.zeros((1 << _RECENT_BITS, 3), np.uint64)
        self._cached_bytes = 0

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        return Encoded.concatenate(map(self._encode_batch, in_batches(texts, _TEXT_BATCH_BYTES)))

    def _encode_batch(self, texts: Sequence[bytes]) -> Encoded:
        if self._cached_bytes > _MAX_CACHE_BYTES:
            self.reset()
        padded = _TEXT_START.join([b"", *texts]) + bytes(16)
        data = np.frombuffer(padded, np.uint8)[:-16]
        starts = self._splitter.word_starts(data)

        known_count = len(self._word_numbers)
        numbers = self._number_words(padded, starts, np.diff(starts, append=len(data)))
        new_count = len(self._word_numbers) - known_count
        self._add_words(list(islice(reversed(self._word_numbers), new_count))[::-1])

        id_offsets = np.frombuffer(self._id_offsets, np.int64)
        firsts = id_offsets[numbers]
        lengths = id_offsets[numbers + 1] - firsts
        ids = gather(np.frombuffer(self._ids, np.uint32), firsts, lengths)
        first_words = np.flatnonzero(data[starts] == _TEXT_START[0])
        return Encoded(ids, np.add.reduceat(lengths, first_words))

    def _number_words(self, padded: bytes, starts: Ints, sizes: Ints) -> Ints:
        """Return each word's number. `padded` must end with 16 spare bytes.

        Most words are short and were seen recently. A hash table in NumPy finds those without a
        Python object for each, and only the others are looked up in the dictionary. A row holds
        three integers: the word's first 8 bytes, its next 7 with its size, and its number.
        """
        # Element i of this view is the 8 bytes that start at byte i.
        windows: NDArray[np.uint64] = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
        low = windows[starts] & _LOW_BYTE_MASKS.take(sizes, mode="clip")
        high = windows[starts + 8] & _LOW_BYTE_MASKS[:8].take(sizes - 8, mode="clip")
        high |= (np.minimum(sizes, 16) << 56).view(np.uint64)
        hashes = (low * _HASH_MULTIPLIER + high) * _HASH_MULTIPLIER
        hashes >>= np.uint64(64 - _RECENT_BITS)
        slots = hashes.view(np.int64)
        rows = self._recent.take(slots, axis=0)
        numbers: Ints = rows[:, 2].astype(np.int64)

        missed = np.flatnonzero((rows[:, 0] != low) | (rows[:, 1] != high))
        ranges = zip(starts[missed].tolist(), (starts + sizes)[missed].tolist(), strict=True)
        word_numbers = self._word_numbers
        numbers[missed] = [word_numbers[padded[start:stop]] for start, stop in ranges]
        short = missed[sizes[missed] < 16]  # A longer word does not fit a row, and always misses.
        columns = low[short], high[short], numbers[short].view(np.uint64)
        self._recent[slots[short]] = np.column_stack(columns)
        return numbers

    def _add_words(self, new_words: list[bytes]) -> None:
        """Encode words that have just been numbered, and append their ids to the cache."""
        for words in in_batches(new_words, _WORD_BATCH_BYTES):
            ids, lengths = self._encode_words(words)
            self._id_offsets.frombytes((len(self._ids) + np.cumsum(lengths)).tobytes())
            self._ids.frombytes(ids.tobytes())
            self._cached_bytes += ids.nbytes + sum(map(len, words)) + _BYTES_PER_ENTRY * len(words)

    def _encode_words(self, words: Sequence[bytes]) -> Encoded:
        """Encode words with `Viterbi` where it can, and with the reference otherwise."""
        if not self._viterbi:
            return self._encode_words_by_reference(words)
        usual = [b"" if len(w) > _MAX_WORD_BYTES or self._is_unusual(w) else w for w in words]
        encoded, needs_reference = self._viterbi.encode(usual)
        needs_reference |= ~np.fromiter(map(bool, usual), bool, len(usual))
        indices = np.flatnonzero(needs_reference).tolist()
        replacements = self._encode_words_by_reference([words[i] for i in indices])
        return encoded.replace_texts(indices, replacements)

    def _encode_words_by_reference(self, words: Sequence[bytes]) -> Encoded:
        """Put an x before each word that does not start a text, and then drop the ids of the x."""
        texts = [word[1:] if word.startswith(_TEXT_START) else b"x" + word for word in words]
        ids, lengths = self._reference.encode([b"x", *texts])
        dropped = [0 if word.startswith(_TEXT_START) else lengths[0] for word in words]
        kept = (lengths[1:] - dropped).astype(np.int64)
        return Encoded(gather(ids, np.cumsum(lengths)[1:] - kept, kept), kept)
