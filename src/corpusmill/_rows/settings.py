from typing import Annotated, Literal

from corpusmill._base.settings import Settings, about

Objective = Literal["causal", "mlm"]
Packing = Literal["concat", "best-fit", "none"]
Split = Literal["all", "train", "validation"]


class RowSettings(Settings, frozen=True, kw_only=True):
    seq_len: Annotated[int, about("Tokens in a row.", ge=1, le=1 << 24)]
    objective: Annotated[Objective, about("What the model predicts.")]
    packing: Annotated[Packing, about("How documents share rows.")]
    seed: Annotated[int, about("Decides the training order and the masks.")]
    split: Annotated[Split, about("Which documents to lay out.")]
    validation_fraction: Annotated[float, about("The share of documents held out.", ge=0, lt=1)]
    mask_probability: Annotated[float, about("The share of tokens to predict.", gt=0, le=1)]
    whole_word: Annotated[bool, about("Mask all the tokens of a word together.")]
    gap: Annotated[int, about("Padding between pieces, for local attention.", ge=0)]
