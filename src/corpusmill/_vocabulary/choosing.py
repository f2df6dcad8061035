"""What becomes of a trained model's tokenizer: it is kept, trimmed to the text, or replaced.

docs/recipes.md states these rules, and benchmarks/README.md has the measurements.
"""

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import msgspec
import numpy as np

from corpusmill._base.arrays import Ints
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import MB
from corpusmill._shape.chat_templates import templates_in
from corpusmill._tokenize.engines import Reference, in_batches
from corpusmill._tokenize.tokenizer import Tokenizer, tokenizer_from
from corpusmill._vocabulary import kinds
from corpusmill._vocabulary.settings import VocabularySettings
from corpusmill._vocabulary.trimming import Trimmer, by_count, template_texts, with_bytes

# A tokenizer suits a text unless it needs so many times the tokens of one that is made for it.
_MOST_TOKENS_RATIO = 1.5
_MOST_UNKNOWN = 0.02
_TRIAL_BYTES, _TRIAL_VOCAB_SIZE = 2 * MB, 16000

_COUNTED_BYTES = 32 * MB
_COVERED_SHARE = 0.999  # Enough text uses nearly every token once, so the rarest are dropped.
# Where more of a text's tokens occur only once, as many of a further text's would be new (Good,
# 1953). So short a text does not show what its language needs, and likely tokens are added.
_MOST_SINGLES, _TOKENS_FOR_SHORT_TEXT = 0.005, 32000
_MOST_SHARE_KEPT = 0.9  # To drop fewer tokens is not worth new ids.
_MOST_SHARE_REQUIRED = 0.75


class Source(NamedTuple):
    """A trained model's tokenizer, and what may be done with it."""

    tokenizer: Tokenizer
    vocab_size: int | None  # It is trimmed to this size, and by default to what the text uses.
    may_replace: bool

    @property
    def chat_tokens(self) -> tuple[str, ...]:
        """The special tokens of its chat template, which a new tokenizer needs too."""
        templates = " ".join(templates_in(self.tokenizer.config).values())
        added = msgspec.json.decode(self.tokenizer.json)["added_tokens"]
        return tuple(t["content"] for t in added if t.get("special") and t["content"] in templates)


class Fit(NamedTuple):
    """How well a tokenizer writes a text."""

    bytes_per_token: float
    unknown_share: float


class Choice(NamedTuple):
    tokenizer: Tokenizer | None  # Without one, a new one is to be trained.
    reason: str


def measure(tokenizer: Tokenizer, texts: list[bytes]) -> Fit | None:
    counts = _count_tokens(tokenizer, texts)
    tokens, unknown = int(counts.sum()), tokenizer.info.roles.get("unk")
    if not tokens:
        return None
    return Fit(
        sum(map(len, texts)) / tokens, 0 if unknown is None else int(counts[unknown]) / tokens
    )


def choose(source: Source, texts: list[bytes], held_out: list[bytes]) -> Choice:
    """`texts` are a fair sample in random order."""
    name = source.tokenizer.info.name
    fit = measure(source.tokenizer, held_out or texts)
    if not source.may_replace or not fit:
        return _trim(source, texts, f"The tokenizer of {name}")
    if fit.unknown_share > _MOST_UNKNOWN:
        why = f"it reads {fit.unknown_share:.0%} of this text's tokens as unknown"
        return Choice(None, f"The tokenizer of {name} is replaced: {why}.")
    ratio = (
        measure(_trial_tokenizer(texts), held_out) or fit
    ).bytes_per_token / fit.bytes_per_token
    why = f"needs {ratio:.2f} times the tokens of a new one"
    if ratio > _MOST_TOKENS_RATIO:
        return Choice(None, f"The tokenizer of {name} is replaced: for this text it {why}.")
    return _trim(source, texts, f"The tokenizer of {name} suits this text (it {why}), and")


def _trial_tokenizer(texts: list[bytes]) -> Tokenizer:
    sample = map(bytes.decode, _first(texts, _TRIAL_BYTES))
    training = kinds.Training(_TRIAL_VOCAB_SIZE, (), sample, Counter())
    trained = kinds.train("bpe", VocabularySettings(), training)
    return tokenizer_from("trial", msgspec.json.decode(trained.to_str()), {})


def _trim(source: Source, texts: list[bytes], subject: str) -> Choice:
    tokenizer, asked, whole = source.tokenizer, source.vocab_size, source.tokenizer.info.vocab_size
    if asked and asked >= whole:
        return Choice(tokenizer, f"{subject} is kept, as it has only {whole:,} tokens.")
    trimmer = Trimmer(tokenizer)
    kept = trimmer.required()
    if asked and len(kept) > _MOST_SHARE_REQUIRED * asked and tokenizer.info.kind == "Unigram":
        trimmer = Trimmer(tokenizer := with_bytes(tokenizer))
        kept = trimmer.required()
    if asked and len(kept) > asked:
        raise CorpusmillError(
            f"--vocab-size {asked} is too small for the tokenizer of {tokenizer.info.name}, whose "
            f"characters and special tokens alone are {len(kept):,}. Give more, or leave it out; "
            "or give --kind to train a new tokenizer."
        )
    counts = _count_tokens(tokenizer, _first(texts, _COUNTED_BYTES))
    in_templates = _count_tokens(tokenizer, template_texts(templates_in(tokenizer.config).values()))
    least = asked or len(kept) + _TOKENS_FOR_SHORT_TEXT
    is_short = (counts == 1).sum() > _MOST_SINGLES * counts.sum()
    used = by_count(counts, 1 if asked or is_short else _COVERED_SHARE)
    kept = trimmer.extended(kept, by_count(in_templates) + used, asked or whole)
    if asked or is_short:
        kept = trimmer.extended(kept, trimmer.likely_unused(counts), least)
    if not asked and len(kept) > _MOST_SHARE_KEPT * whole:
        why = "the text is too short to trim it by" if is_short else "the text uses most of it"
        return Choice(tokenizer, f"{subject} is kept, as {why}.")
    share = counts[list(kept)].sum() / max(1, counts.sum())
    return Choice(
        trimmer.trimmed(kept),
        f"{subject} is trimmed from {whole:,} tokens to {len(kept):,}, which hold {share:.2%} of "
        "the text's tokens. A dropped token is written in shorter ones.",
    )


def _first(texts: list[bytes], size: int) -> list[bytes]:
    ends = accumulate(map(len, texts))
    return [text for text, end in zip(texts, ends, strict=True) if end - len(text) < size]


def _count_tokens(tokenizer: Tokenizer, texts: list[bytes]) -> Ints:
    reference = Reference(msgspec.json.decode(tokenizer.json), tokenizer.json, parse_special=False)
    counts = np.zeros(tokenizer.info.vocab_size, np.int64)
    for batch in in_batches(texts, MB):
        counts += np.bincount(reference.encode(batch).ids, minlength=len(counts))
    return counts
