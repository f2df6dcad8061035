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
    """Which documents are used, and how they are made to fit."""

    too_long: Annotated[
        TooLong,
        about(
            "What happens to a document that is longer than a row. auto shortens one that has a "
            "prompt, and continues any other in the next row."
        ),
    ] = "auto"
    cut_side: Annotated[Side, about("Which end of a prompt or a --cut-field is cut off.")] = "start"
    cut_field: Annotated[
        tuple[str, ...], about("Cut this field or role, not the prompt. May be repeated.")
    ] = ()
    split_by: Annotated[
        Literal["document", "prompt"],
        about("Hold out single documents, or all that share a prompt, as is the default for dpo."),
    ] = "document"
    # The next settings switch on the filters in `filters.py` that have fields of the same names.
    min_tokens: Annotated[int, about("Leave out documents with fewer tokens.", ge=0)] = 0
    dedupe: Annotated[bool, about("Leave out every exact copy of an earlier document.")] = False
    # The rest are for fill-in-the-middle.
    fim_rate: Annotated[Chance, about("Under fim, the share of documents rearranged.")] = 0.5
    fim_spm_rate: Annotated[Chance, about("The share of those that put the suffix first.")] = 0.5
    fim_token: Annotated[
        tuple[str, ...],
        about("Give it three times: the tokens that begin prefix, suffix and middle."),
    ] = ()


class RowSettings(Settings, frozen=True, kw_only=True):
    """Rows."""

    seq_len: Annotated[int, about("Tokens in a row.", ge=1, le=1 << 24)] = 1024
    objective: Annotated[
        ObjectiveName | None,
        about(
            "What the model predicts; by default what suits the model or tokenizer. "
            "fim teaches a causal model to fill in a text's middle too, and dpo is for "
            "preference pairs."
        ),
    ] = None
    packing: Annotated[
        Packing | None,
        about(
            "How documents share rows: end to end (concat), whole where they fit (best-fit), or "
            "not at all. By default what suits the model and the corpus."
        ),
    ] = None
    seed: Annotated[int, about("Decides order and masks, and in training weights and dropout.")] = 0
    split: Annotated[Split, about("Which documents to make rows of.")] = "all"
    validation_fraction: Annotated[float, about("The share of documents held out.", ge=0, lt=1)] = (
        0.01
    )
    mask_probability: Annotated[
        float, about("Under mlm, the share of tokens to predict.", gt=0, le=1)
    ] = 0.15
    whole_word: Annotated[
        bool, about("Mask all the tokens of a word together.", alias="whole_word_masking")
    ] = False
    gap: Annotated[
        int, about("Padding between the documents in a row, for local attention.", ge=0)
    ] = 0


class RowOptions(Options, frozen=True, kw_only=True):
    """The options of `Corpus.rows`."""

    rows: RowSettings
    per_document: DocumentSettings
