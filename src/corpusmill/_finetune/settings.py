"""The options of `finetune`."""

from typing import Annotated, Literal

from msgspec import Meta

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import Options, Part, PositiveInt, Settings, about
from corpusmill._read.settings import ReadSettings
from corpusmill._run.recipe import TaskName
from corpusmill._train.settings import BelowOne, CallSettings

_CALL_SETTINGS = (
    "out",
    "checkpoint_every",
    "time_limit",
    "budget",
    "device",
    "precision",
    "kernels",
    "micro_batch_size",
    "device_memory",
    "tensorboard",
    "wandb",
)


class ExampleSettings(Settings, frozen=True, kw_only=True):
    """Labelled examples."""

    task: Annotated[
        Literal[TaskName, "multiclass"] | None,
        about(
            "classify: one label or several for a text or pair; multiclass and multilabel insist "
            "on either. tag: a label for each word. regress: a number. embed: embeddings for "
            "search. All but embed are detected."
        ),
    ] = None
    test: Annotated[
        str | None, about("The test set; by default the held-out examples.", is_path=True)
    ] = None
    validation: Annotated[
        str | None,
        about("The examples that choose the best epoch; by default some held out.", is_path=True),
    ] = None
    text_key: Annotated[
        tuple[str, ...],
        about(
            "The column of the text or words, by name or from 0. A second is a paired text or "
            "passage, a third hard negatives."
        ),
    ] = ()
    label_key: Annotated[
        str | None,
        about(
            "The label's column, or several with commas. In CoNLL-U: upos, xpos, feats or deprel."
        ),
    ] = None


class TuningSettings(Settings, frozen=True, kw_only=True):
    """Fine-tuning. By default these suit the model's width and the number of examples."""

    epochs: Annotated[PositiveInt | None, about("Passes over the examples.")] = None
    batch_size: Annotated[PositiveInt | None, about("Examples in a step.")] = None
    lr: Annotated[Annotated[float, Meta(gt=0)] | None, about("The peak learning rate.")] = None
    dropout: Annotated[BelowOne | None, about("By default the model's own.")] = None
    seq_len: Annotated[
        Annotated[int, Meta(ge=8)] | None,
        about("Truncate texts to N tokens; by default the model's limit."),
    ] = None
    validation_fraction: Annotated[
        BelowOne | None, about("The share held out; by default a tenth, up to 2,000 examples.")
    ] = None
    seed: Annotated[int, about("Seeds the split, order, head and dropout.")] = 0


class FinetuneOptions(Options, frozen=True, kw_only=True):
    """All the options of `finetune`."""

    examples: ExampleSettings
    tuning: TuningSettings
    call: Annotated[CallSettings, Part(only=_CALL_SETTINGS)]
    read: Annotated[
        ReadSettings, Part(only=("format", "encoding", "delimiter", "quoting", "no_header"))
    ]

    def __post_init__(self) -> None:
        if self.examples.validation and self.tuning.validation_fraction is not None:
            raise CorpusmillError(
                "--validation and --validation-fraction each say what is held out. Give one."
            )

    def check_for(self, task: str | None) -> None:
        """Refuse what only an embedder can have. A run that goes on knows its task."""
        if task != "embed" and len(self.examples.text_key) > 2:
            raise CorpusmillError("--text-key can be given twice at most. Join the other columns.")
        if task != "embed" and self.call.budget:
            raise CorpusmillError("--budget is for --task embed. Give --epochs or --time-limit.")
