"""From a typed phrase to a pattern for decoded tokens, with notes on what the tokenizer has lost.

The phrase is encoded and decoded again, so it loses what the corpus has lost. Then each of its
characters becomes a choice among all that fold to the same.
"""

import re
import string
import unicodedata
from collections import defaultdict
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

from corpusmill._base.errors import CorpusmillError
from corpusmill._tokenize.texts import TokenTexts

MAX_CHARACTERS = 200
_QUOTES = "'\"‘’“”„«»‚‹›‛‟ʼ「」『』"
# Turkish pairs the forms of i otherwise than English, and a keyboard has few kinds of quote.
_ALIKE = str.maketrans(dict.fromkeys(_QUOTES, "'") | {"ı": "i"})
_DOTTED_I = "i\u0307"  # This is İ in lower case, by any rule but the Turkish one.
_SPACE = rb"(?:[\s\x1c-\x1f]|\xc2[\x85\xa0]|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]|\xe3\x80\x80)"
_NO_ACCENT = rb"(?!\xcc|\xcd[\x80-\xaf])"  # With one after it, the last letter would be another.
# Noncharacters mark where there may be a space, a choice of two spellings, and any unknown token.
_GAP, _OPEN, _OR, _CLOSE, _UNKNOWN = map(chr, range(0xFDD0, 0xFDD5))
_PATTERN_OF = {" ": _SPACE + b"+", _GAP: _SPACE + b"*", _OPEN: b"(?:", _OR: b"|", _CLOSE: b")"}
_UNKNOWN_PART = re.compile(f"{_OPEN}([^{_OR}]*){_OR}{_UNKNOWN}{_CLOSE}")
# A special token is one private character, so that "n" is not found in [UNK].
_FIRST_SPECIAL = 0x100000
_MARK = re.compile(f"[{_GAP}-{_UNKNOWN}{chr(_FIRST_SPECIAL)}-\U0010ffff]")


class Phrase(NamedTuple):
    pattern: re.Pattern[bytes]
    ending: re.Pattern[bytes]  # Every match ends in one of this, which is quicker to rule out.
    notes: list[str]  # Each tells of a way in which the ids cannot tell texts apart.


class Phrases:
    """Makes the patterns for one tokenizer's tokens, as `bytes_of` spells them."""

    def __init__(self, texts: TokenTexts) -> None:
        self._texts = texts
        unknown = texts.info.roles.get("unk", -1)
        # GPT-2 calls its EOS the unknown token, although it knows every byte. -1 stands for none.
        self.unknown = -1 if texts.is_byte_level or unknown == texts.info.eos else unknown
        special = sorted({*texts.special, self.unknown})
        self._signs = {id: chr(code) for code, id in enumerate(special, start=_FIRST_SPECIAL)}

    def bytes_of(self, id: int) -> bytes:
        """Spell a token for the search, with ASCII in lower case."""
        if id in self._signs:
            return self._spaced(self._signs[id]).encode()
        token = self._texts.bytes_of(id).lower()
        return self._spaced(token.decode()).encode() if id in self._texts.added else token

    def _spaced(self, token: str) -> str:
        """Where spaces are lost, an added token is a word of its own."""
        return token if self._texts.keeps_spaces else f" {token} "

    def phrase(self, text: str) -> Phrase:
        text = " ".join(_unmarked(unicodedata.normalize("NFC", text)).split())
        if not 0 < len(text) <= MAX_CHARACTERS:
            raise CorpusmillError(f"Search for 1 to {MAX_CHARACTERS} characters.")
        stored = self._stored(text.replace(_DOTTED_I, "i"))
        notes = self._notes_on_changes(text, stored)
        lost_quotes = self._unknown_quotes[:4] if "'" in _fold(text) else []
        lost = dict.fromkeys(_UNKNOWN_PART.findall(stored) or lost_quotes)

        unknown = b"(?!)"
        if lost:
            said = f"The tokenizer stores {' '.join(lost)} as its unknown token"
            # With nothing known beside it, every unknown token would match.
            if _fold(_unmarked(_UNKNOWN_PART.sub("", stored))).strip("' "):
                unknown = self._signs[self.unknown].encode()
                notes.append(f"{said}, so any such token matches.")
            else:
                notes.append(f"{said}, so that spelling cannot be found.")
        special = _PATTERN_OF | {_UNKNOWN: unknown}
        if lost_quotes:
            special["'"] = _any_of(_spellings_of("'") | {unknown})
        return Phrase(*_compiled(self._with_gaps(_fold(stored)) or _fold(text), special), notes)

    def _stored(self, text: str) -> str:
        """Return what the tokenizer makes of a text, with its unknown parts as they were typed."""
        encoded, parts = self._texts.reference.encode(text, add_special_tokens=False), []
        for id, (start, stop) in zip(encoded.ids, encoded.offsets, strict=True):
            typed, part = text[start:stop].strip(), self._texts.bytes_of(id)
            if id == self.unknown and typed.encode() != part:
                part = self._spaced(f"{_OPEN}{typed}{_OR}{_UNKNOWN}{_CLOSE}").encode()
            elif id in self._texts.added:
                # It may have taken the space beside it. In a record, a special one's name is text.
                name, sign = part.decode(), self._signs.get(id)
                either = f"{_OPEN}{name}{_OR}{sign}{_CLOSE}" if sign else name
                part = f"{_GAP}{either}{_GAP}".encode()
            parts.append(part)
        return " ".join(b"".join(parts).decode(errors="replace").split())

    def _with_gaps(self, folded: str) -> str:
        """A tokenizer such as WordPiece forgets whether there was a space beside punctuation."""
        # A quote has a pattern of its own.
        folded = folded.replace(f"{_OPEN}'{_OR}{_UNKNOWN}{_CLOSE}", "'")
        if not self._texts.keeps_spaces:
            folded = "".join(f"{_GAP}{c}{_GAP}" if _is_punctuation(c) else c for c in folded)
            folded = folded.replace(_OPEN + _GAP, _OPEN).replace(_GAP + _OR, _OR)
        return re.sub(f" *{_GAP}[ {_GAP}]*", _GAP, folded).strip(_GAP)

    @cached_property
    def _unknown_quotes(self) -> list[str]:
        return [quote for quote in _QUOTES if _UNKNOWN in self._stored(quote)]

    def _notes_on_changes(self, text: str, stored: str) -> list[str]:
        notes, unspaced, stored = [], text.replace(" ", ""), _unmarked(stored)
        if self._stored("é").strip() == "e":
            notes.append("The tokenizer drops accents, so a letter matches with any or none.")
        elif _fold(stored.replace(" ", "")) != _fold(unspaced):
            notes.append(f"The tokenizer stores this as “{stored}”, so that is what matches.")
        if not self._texts.keeps_spaces and " " in self._stored(unspaced):
            notes.append(
                "The tokenizer does not store whether there was a space beside punctuation or a "
                "Chinese character, so either matches."
            )
        return notes


def _unmarked(text: str) -> str:
    return _MARK.sub("", text)


def _is_punctuation(character: str) -> bool:
    """This is BERT's rule, by which all of ASCII's symbols count."""
    return character in string.punctuation or unicodedata.category(character)[0] == "P"


def _fold(text: str) -> str:
    """Give the same for texts that differ in case, in their quotes, or in how accents are coded."""
    folded = unicodedata.normalize("NFD", text).casefold().replace(_DOTTED_I, "i")
    return unicodedata.normalize("NFC", folded).translate(_ALIKE)


@cache
def _unfolded() -> dict[str, list[str]]:
    """List the other characters that fold to each text. None beyond U+1F000 has a case."""
    others = defaultdict(list)
    for character in map(chr, range(0x1F000)):
        may_fold = character.casefold() != character or unicodedata.decomposition(character)
        if (may_fold or ord(character) in _ALIKE) and (folded := _fold(character)) != character:
            others[folded].append(character)
    return dict(others)


def _spellings_of(folded: str) -> set[bytes]:
    """Return patterns for a folded character in every case, whole or decomposed."""
    cases = [folded, *_unfolded().get(folded, ())]
    spellings = [*cases, *(unicodedata.normalize("NFD", case) for case in cases)]
    return {re.escape(spelling.encode().lower()) for spelling in spellings}


def _choices(folded: str) -> list[set[bytes]]:
    """Return the patterns that may stand for each character.

    A character that folds to several, as ß does to ss, lends some of its bytes to each of them.
    The phrase may begin or end among those several, and then it has the whole character.
    """
    choices = list(map(_spellings_of, folded))
    for several, characters in _unfolded().items():
        for start in range(1 - len(several), len(folded)) if len(several) > 1 else ():
            first, stop = max(0, start), min(len(folded), start + len(several))
            if several.startswith(folded[first:stop], first - start):
                for code in map(str.encode, characters):
                    cuts = [0, *range(first - start + 1, stop - start), len(code)]
                    for at, (left, right) in enumerate(pairwise(cuts), start=first):
                        choices[at].add(b"%s(?=%s)" % (code[left:right], code[right:]))
    return choices


def _compiled(
    folded: str, special: dict[str, bytes]
) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Return a pattern, and its part from the first character on that has only one spelling.

    Python's `re` scans for such a character several times as fast as for a choice.
    """
    spellings = iter(_choices(_unmarked(folded)))
    choices = [{c.encode()} if _MARK.match(c) else next(spellings) for c in folded]
    parts = [special.get(c) or _any_of(its) for c, its in zip(folded, choices, strict=True)]
    known = enumerate(folded.partition(_OPEN)[0])
    first = next((n for n, c in known if len(choices[n]) == 1 and c not in special), 0)
    return re.compile(b"".join(parts) + _NO_ACCENT), re.compile(b"".join(parts[first:]))


def _any_of(choices: set[bytes]) -> bytes:
    return b"(?:%s)" % b"|".join(sorted(choices, reverse=True))
