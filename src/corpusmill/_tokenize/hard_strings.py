"""Texts on which two implementations of a tokenizer tend to differ, for comparing them."""

from collections.abc import Iterable
from itertools import product

_GAPS = ("", " ", "  ", "   ", "\t", "\n", "\n\n", " \n ", "\r\n", "\x0b", "\x85", "\xa0", "\u3000")
_WORDS = ("a", "'s", "'S", "'ll", "’t", "7", "1234567", ".", "?!", "ğ", "漢", "🙂", "_x", "##ing")
_SENTENCES = (
    "The quick brown fox doesn't jump; I'VE 3.14159, $1,000,000 and https://example.org/a?b=c.",
    "IŞIK İstanbul'da ılık, çağdaş; Straße, ΟΔΟΣ οδός, Ǆ ǅ ǆ, ﬁn ½ ² Ⅷ ｆｕｌｌ ｶﾞ",
    "e\u0301 e\u0323\u0301 e\u0301\u0323 \u0301 \u212b \u1112\u1161\u11ab 한국어 i\u0307",
    "中文，没有空格。日本語のテキスト、カタカナ。ภาษาไทยไม่มีช่องว่าง",
    "العَرَبِيَّة ١٢٣ עִבְרִית हिन्दी क़ १२३ русский",
    "👩\u200d👩\u200d👧 🇹🇷 ❤\ufe0f 👍🏽 \u200b\u200e\u2060\ufeff\xad\ufffd\u2028\u2029 ▁ Ġ",
    "def f(x):\n\treturn x**2  # note\n\n\n        y = [1,2,3];;;\x00\x01\x1b[0m\x7f",
    "a" * 99 + " " + "b" * 100 + " " + "c" * 101 + " " + "é" * 101 + " " + "xy" * 300,
    " " * 70 + "x" + "\n" * 40 + "-" * 130 + "0" * 50,
)


def hard_strings(added_tokens: Iterable[str]) -> list[bytes]:
    """Return awkward sentences, every word beside every gap, and each added token in context."""
    texts = [*_SENTENCES, *_GAPS]
    texts += [f"{word}{gap}{word}{gap}" for gap, word in product(_GAPS, _WORDS)]
    texts += [gap + "x" + word for gap, word in product(_GAPS[:6], _WORDS)]
    texts += [f"{token}a{token} b {token}{token}  {token}\n" for token in added_tokens]
    return [text.encode() for text in texts]


def character_test_text(code_point: int) -> bytes:
    """Return a text with the character beside letters, digits, punctuation, marks and spaces."""
    c = chr(code_point)
    # Chinese and Korean make up most of the distinct characters in multilingual text. They have
    # been plain letters in every Unicode table since 1996, so a short text is enough.
    if "\u4e00" <= c <= "\u9fa5" or "\uac00" <= c <= "\ud7a3":
        return f"a{c}'s".encode()
    return f"a{c}'s 1{c}2 {c}. e{c}\u0323 o\u0345{c}  {c}".encode()
