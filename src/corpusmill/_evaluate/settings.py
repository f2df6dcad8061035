"""The options of `eval`."""

from typing import Annotated, Literal

from corpusmill._base.settings import Options, Part, PositiveInt, Settings, about
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._shape.settings import ShapeSettings


class EvalSettings(Settings, frozen=True, kw_only=True):
    """What to score."""

    text: Annotated[
        tuple[str, ...],
        about(
            "Any text that `prepare` reads. Without --text, --pairs and --test, a run's validation "
            "documents.",
            is_path=True,
        ),
    ] = ()
    pairs: Annotated[
        tuple[str, ...],
        about(
            "Minimal pairs: BLiMP's, TurBLiMP's, or two columns with the good sentence first.",
            is_path=True,
        ),
    ] = ()
    test: Annotated[
        tuple[str, ...],
        about(
            "Test examples with their true labels, numbers, answers or passages, read like the "
            "training data.",
            is_path=True,
        ),
    ] = ()
    label_key: Annotated[
        str | None, about("The column of --test with labels or passages. Detected if obvious.")
    ] = None
    limit: Annotated[
        PositiveInt | None,
        about("Score only N examples of --test, and N pairs of each paradigm."),
    ] = None
    sample: Annotated[PositiveInt, about("Tokens of a text that a masked model predicts.")] = 2000
    seed: Annotated[int, about("Seeds --sample.")] = 0
    seq_len: Annotated[
        int | None,
        about(
            "Context length. By default the model's, up to 4,096, or 128 for a masked model on "
            "text."
        ),
    ] = None
    details: Annotated[
        str | None,
        about("Write each sentence's log-probability to this JSON Lines file.", is_local=True),
    ] = None


class ComputeSettings(Settings, frozen=True, kw_only=True):
    """Hardware for scoring."""

    device: Annotated[str, about("auto, cpu, cuda, cuda:1 or mps.")] = "auto"
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"],
        about("auto is fp32 if the model fits. Half precision is faster on a GPU, and less exact."),
    ] = "auto"
    batch_size: Annotated[PositiveInt | None, about("The most sequences computed at once.")] = None


class EvalOptions(Options, frozen=True, kw_only=True):
    """All the options of `eval`."""

    eval: EvalSettings
    compute: ComputeSettings
    shape: Annotated[
        ShapeSettings,
        Part(
            without=(
                "chosen_key",
                "rejected_key",
                "image_key",
                "caption_key",
                "image_dir",
                "image_token",
                "image_positions",
                "keep_field",
            )
        ),
    ]
    read: ReadSettings
    job: Annotated[JobSettings, Part(only=("on_error",))]
