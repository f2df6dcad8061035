"""The settings of rows, which `train`, `show`, `view`, `export` and `Corpus.rows` share."""

from typing import Annotated, Literal

from msgspec import Meta

from corpusmill._base.settings import Options, Settings, about

ObjectiveName = Literal["causal", "mlm", "fim", "dpo"]
Packing = Literal["concat", "best-fit", "none"]
Split = Literal["all", "train", "validation"]
TooLong = Literal["auto", "cut", "drop", "split"]
Side = Literal["start", "end"]
Chance = Annotated[float, Meta(ge=0, le=1)]


class DocumentSettings(Settings, frozen=True, kw_only=True):
    """Filtering, truncation and fill-in-the-middle."""

    too_long: Annotated[
        TooLong,
        about(
            "For a document longer than a row. auto truncates one with a prompt, and splits others."
        ),
    ] = "auto"
    cut_side: Annotated[Side, about("Which end of a prompt or --cut-field is truncated.")] = "start"
    cut_field: Annotated[
        tuple[str, ...], about("Truncate this field or role, not the prompt.")
    ] = ()
    split_by: Annotated[
        Literal["document", "prompt"],
        about("Hold out single documents, or all that share a prompt, as dpo does."),
    ] = "document"
    # The next settings switch on the filters in `filters.py` that have fields of the same names.
    min_tokens: Annotated[int, about("Leave out documents with fewer tokens.", ge=0)] = 0
    dedupe: Annotated[bool, about("Leave out exact duplicates.")] = False
    # The rest are for fill-in-the-middle.
    fim_rate: Annotated[Chance, about("Under fim, the share of documents rearranged.")] = 0.5
    fim_spm_rate: Annotated[Chance, about("The share of those with the suffix first.")] = 0.5
    fim_token: Annotated[
        tuple[str, ...],
        about("The three tokens that begin prefix, suffix and middle."),
    ] = ()


class RowSettings(Settings, frozen=True, kw_only=True):
    """Rows and objective."""

    seq_len: Annotated[int, about("Sequence length: the tokens in a row.", ge=1, le=1 << 24)] = 1024
    objective: Annotated[
        ObjectiveName | None,
        about(
            "Next token, masked tokens, fill-in-the-middle or preference pairs. By default what "
            "suits the model or tokenizer."
        ),
    ] = None
    packing: Annotated[
        Packing | None,
        about(
            "Documents lie end to end, whole where they fit, or one to a row. By default what "
            "suits model and corpus."
        ),
    ] = None
    seed: Annotated[int, about("Seeds order, masks, initial weights and dropout.")] = 0
    split: Annotated[Split, about("Which documents to use.")] = "all"
    validation_fraction: Annotated[float, about("The share of documents held out.", ge=0, lt=1)] = (
        0.01
    )
    mask_probability: Annotated[
        float, about("Under mlm, the share of tokens to predict.", gt=0, le=1)
    ] = 0.15
    whole_word: Annotated[
        bool, about("Mask all of a word's tokens together.", alias="whole_word_masking")
    ] = False
    gap: Annotated[int, about("Padding between a row's documents, for local attention.", ge=0)] = 0


class RowOptions(Options, frozen=True, kw_only=True):
    """The options of `Corpus.rows`."""

    rows: RowSettings
    per_document: DocumentSettings
