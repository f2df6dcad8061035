"""The options of `tokenizer`."""

from typing import Annotated, Literal

from msgspec import Meta

from corpusmill._base.settings import Options, Part, Settings, about
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.settings import TokenizeSettings

Kind = Literal["bpe", "wordpiece", "unigram"]


class VocabularySettings(Settings, frozen=True, kw_only=True):
    """Training a tokenizer."""

    kind: Annotated[
        Kind | None, about("By default byte-level BPE; `pretrain` suits it to the model.")
    ] = None
    vocab_size: Annotated[
        Annotated[int, Meta(ge=16, le=1 << 20)] | None,
        about("By default 32,000; `pretrain` suits it to the size."),
    ] = None
    lowercase: Annotated[bool, about("Lower-case the text, keeping accents.")] = False
    prefix_space: Annotated[
        bool,
        about(
            "Under BPE, tokenize a first word like the others, as taggers need. `pretrain` does so "
            "for masked models."
        ),
    ] = False
    language: Annotated[
        str | None,
        about(
            "The language whose rules --lowercase follows: tr keeps ı and i apart. `pretrain` "
            "drops other languages, and takes a list such as tr,en."
        ),
    ] = None
    # A trained tokenizer's key holds it as it was written, so it stays text.
    sample_size: Annotated[
        str | int, about("The most text to learn from, drawn from all the input.")
    ] = "250MB"

    @property
    def asks_for_new(self) -> bool:
        """Whether it says how a tokenizer is to be made, which a trained one cannot follow."""
        return bool(self.kind or self.lowercase or self.prefix_space)


class TokenizerSettings(Settings, frozen=True, kw_only=True):
    """The tokenizer's folder and sample."""

    out: Annotated[str, about("The tokenizer's folder.", is_local=True)]
    seed: Annotated[int, about("Seeds the sample.")] = 0
    trim: Annotated[
        str | None,
        about(
            "Trim this tokenizer to what the text uses, or to --vocab-size. `train --transfer` "
            "then keeps its tokens' embeddings.",
            is_path=True,
        ),
    ] = None


class TokenizerOptions(Options, frozen=True, kw_only=True):
    """All the options of `tokenizer`."""

    vocabulary: VocabularySettings
    tokenizer: TokenizerSettings
    tokenize: Annotated[TokenizeSettings, Part(only=("add_token",))]
    job: Annotated[JobSettings, Part(only=("memory", "on_error"))]
    shape: Annotated[ShapeSettings, Part(without=("keep_field",))]
    read: ReadSettings
