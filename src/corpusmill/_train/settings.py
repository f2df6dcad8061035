from typing import Annotated, Literal

from msgspec import Meta

from corpusmill._base.settings import Settings, about
from corpusmill._rows.settings import ExampleSettings, Objective, Packing

Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, lt=1)]
SizeName = Literal["tiny", "small", "base", "large"]


class RecipeSettings(Settings, frozen=True, kw_only=True):
    """What is trained. A run keeps these from its first call, so None means "as before"."""

    model: Annotated[
        str | None,
        about(
            "gpt2, llama, bert, roberta, modernbert, longformer or bigbird; or a config.json, "
            "folder or Hub name whose configuration is used with fresh weights."
        ),
    ] = None
    size: Annotated[SizeName | None, about("The family's size; small if not given.")] = None
    init: Annotated[
        str | None, about("Start from the trained weights of a run, a folder or a Hub name.")
    ] = None
    objective: Annotated[
        Objective | None, about("fim teaches a causal model to fill in a text's middle too.")
    ] = None
    seq_len: Annotated[Annotated[int, Meta(ge=4)] | None, about("Tokens in a row.")] = None
    batch_size: Annotated[Count | None, about("Rows in a step.")] = None
    lr: Annotated[Annotated[float, Meta(gt=0)] | None, about("The peak learning rate.")] = None
    warmup_steps: Annotated[Count | None, about("Steps until the peak learning rate.")] = None
    weight_decay: Annotated[Share | None, about("AdamW's, on matrices; 0.1 if not given.")] = None
    dropout: Annotated[Share | None, about("0 for a family, else the configuration's own.")] = None
    seed: Annotated[int | None, about("Decides weights, order, masks and dropout.")] = None
    packing: Annotated[
        Packing | None, about("How documents share rows; by default what suits the model.")
    ] = None
    mask_probability: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        about("The share of tokens that a masked model predicts; 0.15 if not given."),
    ] = None
    whole_word_masking: Annotated[bool | None, about("Mask a word's tokens together.")] = None
    validation_fraction: Annotated[
        Share | None, about("The share of documents held out; 1%, or about 2,000 if fewer.")
    ] = None


class SessionSettings(Settings, frozen=True, kw_only=True):
    """This call. All of these may differ from one call on a run to the next."""

    out: Annotated[str, about("The run folder.")]
    steps: Annotated[
        Count | None,
        about("Steps in all; by default one pass over the corpus. Raise it to extend a run."),
    ] = None
    checkpoint_every: Annotated[
        str | int, about("A number of steps such as 200, or a time such as 10m.")
    ] = "10m"
    eval_every: Annotated[Count, about("Steps between measurements of the validation loss.")] = 200
    time_limit: Annotated[
        str | None, about("Save and stop before this much time has passed, such as 3h.")
    ] = None
    device: Annotated[str, about("auto, cpu, cuda, cuda:1, mps, xla (TPU) or hpu (Gaudi).")] = (
        "auto"
    )
    parallel: Annotated[
        Literal["ddp", "fsdp", "tensor"] | None,
        about(
            "How torchrun's processes share the work: by rows, by rows and weights, or by matrices."
        ),
    ] = None
    rank_timeout: Annotated[
        str, about("How long a silent rank is waited for before the job ends.")
    ] = "10m"
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"], about("The arithmetic. Weights stay in fp32.")
    ] = "auto"
    micro_batch_size: Annotated[
        Count | None, about("Rows that a device computes at once; by default as many as fit.")
    ] = None
    device_memory: Annotated[
        str | int | None, about("Memory that a device may use; by default what is free.")
    ] = None
    tensorboard: Annotated[bool, about("Also write the metrics for TensorBoard.")] = False
    dry_run: Annotated[
        bool,
        about("Print parameters, memory, disk and the measured time to finish; train nothing."),
    ] = False


TRAIN_SETTINGS = (RecipeSettings, SessionSettings, ExampleSettings)


class SampleSettings(Settings, frozen=True, kw_only=True):
    tokens: Annotated[Count, about("The most tokens to generate.")] = 100
    temperature: Annotated[float, about("0 always takes the likeliest token.", ge=0)] = 0.8
    top_k: Annotated[Count, about("Draw from this many of the likeliest tokens.")] = 40
    seed: Annotated[int, about("Decides the draws.")] = 0


class PublishSettings(Settings, frozen=True, kw_only=True):
    private: Annotated[bool, about("Create the repository as a private one.")] = False
    language: Annotated[str | None, about("The model's language for its card, such as tr.")] = None
    license: Annotated[str | None, about("Its licence for the card, such as apache-2.0.")] = None
