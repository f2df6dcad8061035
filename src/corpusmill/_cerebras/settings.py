from typing import Annotated, Literal

from corpusmill._base.settings import Settings, about


class CerebrasSettings(Settings, frozen=True, kw_only=True):
    """Options."""

    config: Annotated[str, about("A ModelZoo YAML file with setup, processing and dataset.")]
    special_tokens: Annotated[
        Literal["text", "parse"],
        about("parse makes a special token typed inside a record that token, as ModelZoo does."),
    ] = "text"
    memory: Annotated[str | int | None, about("Memory for tokenizing, as in `prepare`.")] = None
    ray: Annotated[str | None, about("Tokenize on a Ray cluster, as in `prepare`.")] = None
    max_record_size: Annotated[str | int | None, about("The largest record that is read.")] = None
    encoding: Annotated[str | None, about("The encoding of files that are not Unicode.")] = None
