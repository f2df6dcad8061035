"""The settings that choose a tokenizer and its engine."""

from typing import Annotated, Literal

from corpusmill._base.settings import Settings, about


class TokenizeSettings(Settings, frozen=True, kw_only=True):
    """Tokenizing."""

    tokenizer: Annotated[
        str | None,
        about(
            "A Hub NAME or NAME@REVISION, a run, a folder, a tokenizer.json, vocab.txt or "
            "vocab.json, or a SentencePiece model.",
            is_path=True,
        ),
    ] = None
    add_token: Annotated[tuple[str, ...], about("Add a special token.")] = ()
    special_tokens: Annotated[
        Literal["text", "parse"],
        about("Whether a special token inside a record stays text or is parsed."),
    ] = "text"
    engine: Annotated[
        Literal["auto", "reference"],
        about("auto uses a fast engine that matches the reference, Hugging Face tokenizers."),
    ] = "auto"
