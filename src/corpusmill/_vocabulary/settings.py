from typing import Annotated, Literal

from msgspec import Meta

from corpusmill._base.settings import Settings, about
from corpusmill._read.settings import ReadSettings
from corpusmill._shape.settings import ShapeSettings

Kind = Literal["bpe", "wordpiece", "unigram"]


class VocabularySettings(Settings, frozen=True, kw_only=True):
    """The tokenizer to train."""

    kind: Annotated[
        Kind | None, about("Byte-level BPE if not given; `pretrain` picks what suits the model.")
    ] = None
    vocab_size: Annotated[
        Annotated[int, Meta(ge=16, le=1 << 20)] | None,
        about("Tokens in all. 32,000 if not given; `pretrain` picks what suits the size."),
    ] = None
    lowercase: Annotated[bool, about("Lower-case the text. Accents are always kept.")] = False
    language: Annotated[
        str | None, about("The language whose rules --lowercase follows: tr keeps ı and i apart.")
    ] = None
    sample_size: Annotated[
        str | int, about("The most text to learn from, drawn from all of the input.")
    ] = "250MB"


class TokenizerSettings(Settings, frozen=True, kw_only=True):
    """The job."""

    out: Annotated[str, about("The tokenizer's folder.")]
    add_token: Annotated[tuple[str, ...], about("One more special token. May be repeated.")] = ()
    seed: Annotated[int, about("Decides the sample.")] = 0
    memory: Annotated[
        str | int | None, about("Memory for the whole job. By default a quarter of the machine's.")
    ] = None
    on_error: Annotated[
        Literal["stop", "skip"], about("Stop at a bad record, or count it and go on.")
    ] = "stop"


TOKENIZER_SETTINGS = (VocabularySettings, TokenizerSettings, ShapeSettings, ReadSettings)
