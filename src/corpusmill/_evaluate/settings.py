"""The options of `eval`."""

from typing import Annotated, Literal

from corpusmill._base.settings import Options, Part, PositiveInt, Settings, about
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._shape.settings import ShapeSettings


class EvalSettings(Settings, frozen=True, kw_only=True):
    """What is measured."""

    text: Annotated[
        tuple[str, ...],
        about(
            "Text to score: anything that `prepare` reads. May be repeated. Without --text, "
            "--pairs and --test, a run's own validation documents.",
            is_path=True,
        ),
    ] = ()
    pairs: Annotated[
        tuple[str, ...],
        about(
            "A file or folder of minimal pairs: BLiMP's, TurBLiMP's, or two columns with the good "
            "sentence first. May be repeated.",
            is_path=True,
        ),
    ] = ()
    test: Annotated[
        tuple[str, ...],
        about(
            "Examples of the model's job, with their true labels, numbers, answers or passages. "
            "They are read as its training data was. May be repeated.",
            is_path=True,
        ),
    ] = ()
    label_key: Annotated[
        str | None, about("The column of --test with the labels or passages, if it is not obvious.")
    ] = None
    limit: Annotated[
        PositiveInt | None,
        about("Score only the first N examples of --test, and N pairs of each paradigm."),
    ] = None
    sample: Annotated[PositiveInt, about("The tokens of a text that a masked model predicts.")] = (
        2000
    )
    seed: Annotated[int, about("Decides which tokens --sample takes.")] = 0
    seq_len: Annotated[
        int | None,
        about(
            "The tokens that a model sees at once. By default as many as it knows, up to 4,096; "
            "up to 128 for a masked model on a text."
        ),
    ] = None
    details: Annotated[
        str | None,
        about("Write each sentence's log-probability to this JSON Lines file.", is_local=True),
    ] = None


class ComputeSettings(Settings, frozen=True, kw_only=True):
    """Computing."""

    device: Annotated[str, about("auto, cpu, cuda, cuda:1 or mps.")] = "auto"
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"],
        about("Half precision is faster on a GPU, and less exact. auto is fp32 if the model fits."),
    ] = "auto"
    batch_size: Annotated[
        PositiveInt | None, about("The most sequences that are computed at once.")
    ] = None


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
