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
    """The examples."""

    task: Annotated[
        Literal[TaskName, "multiclass"] | None,
        about(
            "classify: a label for a text or two, or several if the table has them; multiclass "
            "and multilabel insist on either. regress: a number. tag: a label for each word. "
            "embed: vectors for search. By default the file tells which of the others."
        ),
    ] = None
    test: Annotated[
        str | None, about("The examples to report on; by default those held out.", is_path=True)
    ] = None
    validation: Annotated[
        str | None,
        about("The examples that choose the best epoch; by default some held out.", is_path=True),
    ] = None
    text_key: Annotated[
        tuple[str, ...],
        about(
            "The column of the text or the words, by name or from 0. Twice for two texts, or for a "
            "query and its passage; a third has hard negatives."
        ),
    ] = ()
    label_key: Annotated[
        str | None,
        about(
            "The column of the label, or several with commas between them. In CoNLL-U: upos, xpos, "
            "feats or deprel."
        ),
    ] = None


class TuningSettings(Settings, frozen=True, kw_only=True):
    """What is trained. By default these suit the model's width and the number of examples."""

    epochs: Annotated[PositiveInt | None, about("Passes over the examples.")] = None
    batch_size: Annotated[PositiveInt | None, about("Examples in a step.")] = None
    lr: Annotated[Annotated[float, Meta(gt=0)] | None, about("The peak learning rate.")] = None
    dropout: Annotated[BelowOne | None, about("By default the model's own.")] = None
    seq_len: Annotated[
        Annotated[int, Meta(ge=8)] | None,
        about("The most tokens of a text that are read; by default as many as the model knows."),
    ] = None
    validation_fraction: Annotated[
        BelowOne | None, about("The share held out; by default a tenth, up to 2,000 examples.")
    ] = None
    seed: Annotated[int, about("Decides what is held out, the order, the head and dropout.")] = 0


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
