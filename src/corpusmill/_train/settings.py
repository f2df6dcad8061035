"""The options of `train` and its kin. The command line imports them without torch."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import (
    BYTES,
    SECONDS,
    Options,
    Part,
    PositiveInt,
    Quantity,
    Settings,
    about,
    flag,
)
from corpusmill._base.units import format_count, parse_count, parse_duration
from corpusmill._model.sizes import size_named
from corpusmill._rows.settings import DocumentSettings, RowSettings
from corpusmill._run.recipe import LENGTHS, RecipeName

BelowOne = Annotated[float, Meta(ge=0, lt=1)]

FAMILY_NAMES = ("gpt2", "llama", "bert", "roberta", "modernbert", "longformer", "bigbird")
_SHORTEST_ROW = 4


class Interval(NamedTuple):
    """The distance between checkpoints, in steps or else in seconds."""

    steps: int | None = None
    seconds: float = 0


def _parse_interval(value: Any, option: str) -> Interval:
    if not str(value).isdecimal():
        return Interval(seconds=parse_duration(str(value), option))
    if int(value) == 0:
        raise CorpusmillError(f"{option} cannot be 0. Write it like 200 or 10m.")
    return Interval(steps=int(value))


_INTERVAL = Quantity(_parse_interval, lambda interval: SECONDS.format(interval.seconds))


class RecipeSettings(Settings, frozen=True, kw_only=True):
    """Model and optimizer. A run keeps these from its first call, so None means "as before"."""

    model: Annotated[
        str | None,
        about(
            f"{', '.join(FAMILY_NAMES[:-1])} or {FAMILY_NAMES[-1]}; or a config.json, "
            "folder or Hub name whose configuration is used with fresh weights.",
            is_path=True,
        ),
    ] = None
    size: Annotated[
        str | None,
        about(
            "tiny, small, base, large, or layers and width as in 4x256. By default small, or what "
            "suits the --budget."
        ),
    ] = None
    init: Annotated[
        str | None,
        about("Start from this trained model's weights.", is_path=True),
    ] = None
    transfer: Annotated[
        str | None,
        about(
            "Start from what fits of a trained model, under any tokenizer: its lowest layers if "
            "family and width allow, else its embeddings.",
            is_path=True,
        ),
    ] = None
    branch: Annotated[
        str | None,
        about(
            "Start from the checkpoint RUN or RUN@STEP, optimizer included, with another mixture, "
            "length or learning rate.",
            is_local=True,
        ),
    ] = None
    recipe: Annotated[
        RecipeName | None,
        about("The defaults: tuned, or classic for plain AdamW and transformers' initialization."),
    ] = None
    lora: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        about("Freeze --init and train LoRA adapters of this rank, such as 16."),
    ] = None
    beta: Annotated[
        Annotated[float, Meta(gt=0, le=100)] | None,
        about("DPO's beta: how closely the model is held to --init. By default 0.1."),
    ] = None
    batch_size: Annotated[PositiveInt | None, about("Rows in a step, over all devices.")] = None
    lr: Annotated[Annotated[float, Meta(gt=0)] | None, about("The peak learning rate.")] = None
    warmup_steps: Annotated[PositiveInt | None, about("Steps of learning rate warm-up.")] = None
    weight_decay: Annotated[BelowOne | None, about("Weight decay of matrices. By default 0.1.")] = (
        None
    )
    dropout: Annotated[
        BelowOne | None, about("By default 0 for a named family, else the configuration's own.")
    ] = None

    def __post_init__(self) -> None:
        if self.size is not None:
            size_named(self.size, any_width=bool(self.transfer))
        for other in ("init", "branch", "lora"):
            if self.transfer and getattr(self, other):
                raise CorpusmillError(
                    f"--transfer and {flag(other)} each say what the run starts from. Give one."
                )


class CallSettings(Settings, frozen=True, kw_only=True):
    """Length, checkpoints and hardware. These may differ from one call on a run to the next."""

    out: Annotated[str, about("The run folder.", is_local=True)]
    steps: Annotated[
        PositiveInt | None,
        about("Steps in all; usually one epoch by default. Raise it to extend a run."),
    ] = None
    tokens: Annotated[
        int | None,
        about(
            "The length in tokens, such as 20M or 2B.",
            quantity=Quantity(parse_count, format_count),
        ),
    ] = None
    epochs: Annotated[
        Annotated[float, Meta(gt=0, le=1e6)] | None,
        about("The length in passes over the corpus."),
    ] = None
    budget: Annotated[
        float | None,
        about(
            "The run's time over all restarts, such as 12h. It chooses the steps, and a new "
            "model's size.",
            quantity=SECONDS,
        ),
    ] = None
    finish: Annotated[bool, about("Decay the learning rate now, and end the run.")] = False
    checkpoint_every: Annotated[
        Interval, about("Steps such as 200, or a time.", quantity=_INTERVAL)
    ] = Interval(seconds=600)
    eval_every: Annotated[PositiveInt, about("Steps between validations.")] = 200
    time_limit: Annotated[
        float | None,
        about("Save and stop within this time, such as 3h.", quantity=SECONDS),
    ] = None
    device: Annotated[str, about("auto, cpu, cuda, cuda:1, mps, xla (TPU) or hpu (Gaudi).")] = (
        "auto"
    )
    parallel: Annotated[
        Literal["ddp", "fsdp", "tensor"] | None,
        about("Under torchrun: data, fully sharded or tensor parallelism."),
    ] = None
    rank_timeout: Annotated[
        float, about("End the job if a rank is silent this long.", quantity=SECONDS)
    ] = 600
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"],
        about("Mixed precision. Weights stay in fp32."),
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "reference"],
        about("auto uses fast kernels that pass a trial; reference uses none."),
    ] = "auto"
    micro_batch_size: Annotated[
        PositiveInt | None,
        about(
            "Rows a device computes at once, with gradient accumulation. By default as many as fit."
        ),
    ] = None
    device_memory: Annotated[
        int | None, about("Memory a device may use; by default what is free.", quantity=BYTES)
    ] = None
    tensorboard: Annotated[bool, about("Also log to TensorBoard.")] = False
    wandb: Annotated[bool, about("Also log to Weights & Biases.")] = False
    dry_run: Annotated[
        bool,
        about("Only print parameters, memory, disk and the measured time to finish."),
    ] = False

    @property
    def length(self) -> str | None:
        """The name of the option that says how long to train, if one does."""
        return next((name for name in LENGTHS if getattr(self, name)), None)

    def require_whole_weights(self, what: str) -> None:
        if self.parallel in ("fsdp", "tensor"):
            raise CorpusmillError(f"{what} does not run under --parallel {self.parallel}. Use ddp.")

    def __post_init__(self) -> None:
        lengths = [name for name in LENGTHS if getattr(self, name) is not None]
        if len(lengths) > 1:
            raise CorpusmillError(
                f"{flag(lengths[0])} and {flag(lengths[1])} each say how long to train. Give one."
            )
        if lengths and not getattr(self, lengths[0]):
            raise CorpusmillError(f"{flag(lengths[0])} cannot be 0. Give more, or leave it out.")
        if self.rank_timeout < 1:
            raise CorpusmillError(
                f"--rank-timeout cannot be {self.rank_timeout:g}s. Give 1s or more."
            )


class TrainOptions(Options, frozen=True, kw_only=True):
    """All the options of `train`."""

    recipe: RecipeSettings
    # A run makes both splits, and its model's family decides the gap.
    rows: Annotated[
        RowSettings,
        Part(
            without=("split", "gap"),
            own_default=("seq_len", "validation_fraction", "mask_probability"),
        ),
    ]
    call: CallSettings
    per_document: DocumentSettings

    def __post_init__(self) -> None:
        if self.rows.seq_len < _SHORTEST_ROW:
            raise CorpusmillError(
                f"--seq-len cannot be {self.rows.seq_len}. Expected int >= {_SHORTEST_ROW}."
            )

    def given_for_recipe(self) -> dict[str, Any]:
        """Return the values that the caller gave, of the options that a run keeps."""
        groups = (self.recipe, self.rows, self.per_document)
        given = (pair for group in groups for pair in self.given_in(group).items())
        return {name: value for name, value in given if value is not None}

    @property
    def seq_len(self) -> int | None:
        """The length of a row, if the caller has chosen it."""
        return self.rows.seq_len if "seq_len" in self.given else None


class DoctorSettings(Settings, frozen=True, kw_only=True):
    """The model to try."""

    model: Annotated[str, about("As for `train`.", is_path=True)] = "gpt2"
    size: Annotated[str | None, about("By default small on a GPU, 4x256 on a CPU.")] = None
    seq_len: Annotated[
        Annotated[int, Meta(ge=16)] | None, about("Sequence length; by default the size's own.")
    ] = None
    device: Annotated[str, about("auto, cpu, cuda, cuda:1 or mps.")] = "auto"
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"], about("Try only this precision.")
    ] = "auto"


class DoctorOptions(Options, frozen=True, kw_only=True):
    """All the options of `doctor`."""

    doctor: DoctorSettings
