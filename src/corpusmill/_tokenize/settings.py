"""The settings that choose a tokenizer and its engine."""

from typing import Annotated, Literal

from corpusmill._base.settings import Settings, about


class TokenizeSettings(Settings, frozen=True, kw_only=True):
    """Tokenizer."""

    tokenizer: Annotated[
        str | None,
        about(
            "A Hugging Face Hub name (NAME or NAME@REVISION), a run, a folder, or a file: "
            "tokenizer.json, vocab.txt, vocab.json or a SentencePiece model.",
            is_path=True,
        ),
    ] = None
    add_token: Annotated[
        tuple[str, ...], about("Add a special token to the tokenizer. May be repeated.")
    ] = ()
    special_tokens: Annotated[
        Literal["text", "parse"],
        about("Whether a special token typed inside a record stays text or becomes that token."),
    ] = "text"
    engine: Annotated[
        Literal["auto", "reference"],
        about("auto uses a fast engine that matches Hugging Face tokenizers, the reference."),
    ] = "auto"
