"""What ids say about their text: each token's text for display, and which tokens make up a word."""

import codecs
import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from corpusmill._base.arrays import Ints
from corpusmill._tokenize.canonical import is_byte_level
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary

# Byte-level BPE spells a printable byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate((b for b in range(256) if b not in _PRINTABLE), start=0x100))
_LETTER_OF = {byte: letter for letter, byte in _BYTE_OF.items()}
BYTE_FALLBACK_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_PARTIAL_CHARACTER = "\ufffd"  # A token that holds only part of a character decodes to this.
_MAX_WORD_TOKENS = 16  # A script without spaces must not turn a whole sentence into one word.


def byte_level_spelling(text: bytes) -> str:
    return text.decode("latin-1").translate(_LETTER_OF)


class TokenTexts:
    """Decodes tokens one by one, also where a character is spread over several of them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spec = msgspec.json.decode(tokenizer.json)
        self.info = tokenizer.info
        self.json = tokenizer.json
        self.special = set(tokenizer.info.special)
        self.tokens = {id: token for token, id in vocabulary(spec).items()}
        self.added = {token["id"] for token in spec["added_tokens"]}
        self.is_byte_level = is_byte_level(spec)
        self._subword_prefix = spec["model"].get("continuing_subword_prefix") or ""
        self._word_suffix = spec["model"].get("end_of_word_suffix") or ""
        self._is_word_level = tokenizer.info.kind == "WordLevel"
        # Other tokenizers drop the text's spaces, so the spaces shown between words are a guess.
        self.keeps_spaces = not (self._subword_prefix or self._word_suffix or self._is_word_level)
        self._decoded: dict[int, str] = {}

    @cached_property
    def reference(self) -> Any:
        """The tokenizer as Hugging Face's library has it, for encoding a few words."""
        from tokenizers import Tokenizer as Reference

        return Reference.from_buffer(self.json)

    def bytes_of(self, id: int) -> bytes:
        """Return a token's bytes, with a space in front if it starts a word."""
        token = self.tokens.get(id, f"<{id}?>")
        if id in self.added or id not in self.tokens:
            return token.encode()
        if self._word_suffix and token.endswith(self._word_suffix):
            token = token.removesuffix(self._word_suffix) + " "
        if self.is_byte_level:
            return token.translate(_BYTE_OF).encode("latin-1", "replace")
        if match := BYTE_FALLBACK_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        if self._subword_prefix and token.startswith(self._subword_prefix):
            return token.removeprefix(self._subword_prefix).encode()
        space = " " if self._subword_prefix or self._is_word_level else ""
        return (space + token.replace("▁", " ")).encode()

    def texts(self, ids: Iterable[int]) -> list[str]:
        """Return a text for each token. A split character goes to the token in which it starts.

        GPT-2 has two tokens for "🙂", and their texts are "🙂" and "".
        """
        ids = list(ids)
        for id in set(ids) - self._decoded.keys():
            self._decoded[id] = self.bytes_of(id).decode(errors="replace")
        texts = list(map(self._decoded.__getitem__, ids))
        done = 0
        for index in [i for i, text in enumerate(texts) if _PARTIAL_CHARACTER in text]:
            if index >= done:
                done = self._join_split_characters(ids, texts, index)
        return texts

    def _join_split_characters(self, ids: list[int], texts: list[str], first: int) -> int:
        """Correct `texts` from `first` until a token ends on a whole character; return the next."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        owner = first  # The unfinished character started in this token.
        for index in range(first, len(ids)):
            text = decoder.decode(self.bytes_of(ids[index]))
            if text and index > first:
                texts[owner] += text[0]
                text, owner = text[1:], index
            texts[index] = text
            pending_bytes, _ = decoder.getstate()
            if not pending_bytes:
                return index + 1
        texts[owner] += decoder.decode(b"", final=True)
        return len(ids)


class WordBoundaries:
    """Tells from ids alone which tokens make up one word, for whole-word masking."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        texts = TokenTexts(tokenizer)
        self._joins_left = np.zeros(tokenizer.info.vocab_size, bool)
        self._joins_right = np.zeros(tokenizer.info.vocab_size, bool)
        for id in texts.tokens:
            text = texts.bytes_of(id).decode(errors="replace") or " "
            self._joins_left[id] = _is_word_character(text[0])
            self._joins_right[id] = _is_word_character(text[-1]) or text == " "

    def word_numbers(self, ids: Ints, positions: Ints) -> Ints:
        """Number the words from 0, and return the word of the token at each of these positions."""
        tokens = ids[positions]
        is_joined = self._joins_right[tokens[:-1]] & self._joins_left[tokens[1:]]
        starts_word = np.concatenate([[True], ~is_joined | (np.diff(positions) > 1)])
        indices = np.arange(len(positions))
        index_in_word = indices - np.maximum.accumulate(np.where(starts_word, indices, 0))
        return np.asarray(np.cumsum(index_in_word % _MAX_WORD_TOKENS == 0) - 1)


def _is_word_character(character: str) -> bool:
    """Accept letters, numbers, combining marks, and part of any character."""
    return character == _PARTIAL_CHARACTER or unicodedata.category(character)[0] in "LNM"
