"""Each token's own text, also where a character is spread over several."""

import codecs
import re
from collections.abc import Iterable

import msgspec

from corpusmill._tokenize.canonical import steps_of
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary

# Byte-level BPE writes a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate((b for b in range(256) if b not in _PRINTABLE), start=0x100))
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")


class TokenTexts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        spec = msgspec.json.decode(tokenizer.json)
        self.pieces = {id: piece for piece, id in vocabulary(spec).items()}
        self.info, self.normalizer = tokenizer.info, spec.get("normalizer")
        self.special = set(tokenizer.info.special)
        self._added = {token["id"] for token in spec["added_tokens"]}
        steps = steps_of(spec.get("pre_tokenizer"))
        self._is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        self._prefix = spec["model"].get("continuing_subword_prefix") or ""
        self._suffix = spec["model"].get("end_of_word_suffix") or ""
        self._is_word_level = tokenizer.info.kind == "WordLevel"
        self.keeps_spaces = not (self._prefix or self._suffix or self._is_word_level)
        self._known: dict[int, str] = {}

    def bytes_of(self, id: int) -> bytes:
        """With a space in front where the token begins a word."""
        piece = self.pieces.get(id, f"<{id}?>")
        if id in self._added or id not in self.pieces:
            return piece.encode()
        if self._suffix and piece.endswith(self._suffix):
            piece = piece.removesuffix(self._suffix) + " "
        if self._is_byte_level:
            return piece.translate(_BYTE_OF).encode("latin-1", "replace")
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if self._prefix and piece.startswith(self._prefix):
            return piece.removeprefix(self._prefix).encode()
        return (" " * bool(self._prefix or self._is_word_level) + piece.replace("▁", " ")).encode()

    def texts(self, ids: Iterable[int]) -> list[str]:
        """A split character goes to the token that begins it, so one that only goes on is empty."""
        ids = list(ids)
        for id in set(ids) - self._known.keys():
            self._known[id] = self.bytes_of(id).decode(errors="replace")
        texts, at = list(map(self._known.__getitem__, ids)), 0
        for number in [n for n, text in enumerate(texts) if "\ufffd" in text]:
            if number >= at:
                at = self._mend(ids, texts, number)
        return texts

    def _mend(self, ids: list[int], texts: list[str], first: int) -> int:
        """Decode on from a token with part of a character until none is open. Returns the next."""
        decoder, opener = codecs.getincrementaldecoder("utf-8")("replace"), first
        for at in range(first, len(ids)):
            text = decoder.decode(self.bytes_of(ids[at]))
            texts[at] = text[at > first :]
            if text and at > first:
                texts[opener], opener = texts[opener] + text[0], at
            if not decoder.getstate()[0]:
                return at + 1
        texts[opener] += decoder.decode(b"", final=True)
        return len(ids)
