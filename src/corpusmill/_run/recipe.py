"""A run's recipe: all that decides its result, except the number of steps.

It is chosen in the run's first call and then kept. Every checkpoint carries its digest, so the
stored names, order and defaults of these structs must never change. A new field needs a default,
which is left out of the digest.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_bytes
from corpusmill._base.hashing import digest
from corpusmill._base.settings import flag
from corpusmill._model.sizes import size_named
from corpusmill._rows.settings import DocumentSettings, ObjectiveName, Packing
from corpusmill._run.settings import RecipeName, TaskName, TrainOptions

if TYPE_CHECKING:
    from corpusmill._model.heads import Head

T = TypeVar("T")


class MixtureEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One corpus of a mixture. Without weights, the corpora are mixed by their sizes."""

    fingerprint: str
    weight: float | None


class PackedAttention(msgspec.Struct, frozen=True):
    """How the model's family attends in a packed row."""

    keeps_documents_apart: bool = msgspec.field(name="keeps_apart")
    gap: int


class Task(msgspec.Struct, frozen=True, kw_only=True):
    """What only a run of `finetune` has."""

    labels: list[str]  # A label's id is its index here.
    text_keys: list[str]  # These two name the columns that were read.
    label_key: str
    epochs: int
    max_length: int  # A longer text is truncated, and a longer sentence of tagged words is split.
    mean_length: int
    head_lr_scale: float
    freezes_embeddings: bool


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    """What only the tuned recipe has."""

    embedding_lr_scale: float  # Under Muon, the embeddings' rate is this many times `lr`.
    validation_mask_probability: float
    validation_rows: int
    eval_every: int | None = None  # A small corpus has this in place of --eval-every's default.
    keeps_best: bool = False  # The finished model is the one with the lowest validation loss.


class Lora(msgspec.Struct, frozen=True, kw_only=True):
    """What only a run with --lora has."""

    rank: int
    alpha: float
    trains_embeddings: bool  # The corpus has tokens that --init has not learnt.


class Preference(msgspec.Struct, frozen=True, kw_only=True):
    """What only a run on preference pairs has."""

    beta: float
    mean_length: int  # A pair has so many tokens, over both its sequences.


class Branch(msgspec.Struct, frozen=True, kw_only=True):
    """Where a run of --branch has left the run that it came from, its parent."""

    source: str  # This is --branch as it was given, made absolute.
    checkpoint: str
    parent_key: str
    # The schedule counts on from so many steps. With 0 it warms up again.
    earlier_steps: int
    steps_left: int  # The parent had so many to go, at this run's batch.
    orders: list[tuple[int, int]]  # Each corpus goes on with this seed, from this position.


class Recipe(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The options of a run, with every default filled in."""

    fingerprint: str  # It names the first corpus.
    tokenizer: str  # This is the tokenizer's identity.
    model: str
    model_digest: str
    size: str
    init: str | None
    init_type: str | None  # This is the model type of --init.
    config: dict[str, Any]
    objective: ObjectiveName | TaskName
    seq_len: int
    batch_size: int
    lr: float
    warmup_steps: int
    weight_decay: float
    dropout: float | None
    seed: int
    packing: Packing
    mask_probability: float
    whole_word_masking: bool
    validation_fraction: float
    examples: dict[str, Any] = {}  # It holds the `DocumentSettings` that are not defaults.
    mixture: list[MixtureEntry] = []  # It is empty if there is one corpus.
    needs_target: bool = False  # Documents without a target are left out of the rows.
    # This follows from `config`, and is stored for the viewer, which cannot import the families.
    attention: PackedAttention | None = msgspec.field(default=None, name="reach")
    optimizer: str = "adamw"
    schedule: str = "wsd"
    # An objective that uses another's rows, such as those of causal, names it here for the viewer.
    rows_like: ObjectiveName | None = None
    task: Task | None = None
    tuning: Tuning | None = None  # Without it, this is the classic recipe.
    branch: Branch | None = None
    lora: Lora | None = None
    preference: Preference | None = None
    # Truncation leaves a prompt a quarter of its row, and leaves out a pair that it makes a tie.
    careful_cuts: bool = False
    validation_seed: int | None = None  # Without it, the seed of training also picks those rows.
    # This is --validation-fraction, where that would have held out what an earlier run has learnt.
    asked_validation_fraction: float | None = None
    # The model with the lowest validation loss is delivered, if the last one's is higher by more
    # than this share. Under --init, the model that the run began with competes too.
    best_margin: float | None = None
    useful_passes: int | None = None  # A budget ends after so many passes over the text.
    router_loss_weight: float | None = None  # Experts add so much of their load-balancing loss.

    def __post_init__(self) -> None:
        # msgspec omits a string only if it is the very object that the default is.
        self.optimizer = sys.intern(self.optimizer)
        self.schedule = sys.intern(self.schedule)

    @property
    def key(self) -> str:
        """The digest by which a checkpoint is known to belong to this run."""
        return digest(msgspec.structs.replace(self, attention=None))

    @property
    def name(self) -> RecipeName:
        return "tuned" if self.tuning else "classic"

    @property
    def keeps_best(self) -> bool:
        return self.best_margin is not None or bool(self.tuning and self.tuning.keeps_best)

    @property
    def earlier_steps(self) -> int:
        return self.branch.earlier_steps if self.branch else 0

    @property
    def row_objective(self) -> ObjectiveName:
        """The objective that lays out and labels the rows."""
        assert not self.task
        return self.rows_like or cast(ObjectiveName, self.objective)

    @property
    def mean_length(self) -> int:
        """The tokens that are computed for a row, where its padding is not."""
        unpadded = self.task or self.preference
        return unpadded.mean_length if unpadded else self.seq_len

    @property
    def head(self) -> "Head":
        return cast(TaskName, self.objective) if self.task else "language"

    @property
    def corpora(self) -> list[MixtureEntry]:
        """An entry for each corpus, even if there is only one."""
        return self.mixture or [MixtureEntry(self.fingerprint, None)]

    @property
    def document_settings(self) -> DocumentSettings:
        return msgspec.convert(self.examples, DocumentSettings)

    def changes(self, options: TrainOptions) -> Iterator[tuple[str, Any, Any]]:
        """Yield each option that a call gives another value: its name, ours and the call's."""
        recorded = msgspec.structs.asdict(self) | msgspec.structs.asdict(self.document_settings)
        recorded |= {"recipe": self.name, "branch": self.branch and self.branch.source}
        recorded |= {"lora": self.lora and self.lora.rank}
        recorded |= {"beta": self.preference and self.preference.beta}
        if self.asked_validation_fraction:
            recorded["validation_fraction"] = self.asked_validation_fraction
        asked = options.given_in(options.recipe) | options.given_in(options.rows)
        if "whole_word" in asked:
            asked["whole_word_masking"] = asked.pop("whole_word")
        asked |= options.given_in(options.per_document)
        for name, given in asked.items():
            kept = recorded[name]
            if name == "model":
                is_same = model_digest(given) == self.model_digest
                if given == kept:
                    given = f"{given} (whose content changed)"
            elif name == "init":
                is_same = absolute_if_local(given) == kept
            elif name == "branch":
                is_same = os.path.abspath(os.path.expanduser(given)) == kept
            elif name == "size":
                is_same = size_named(given).name == kept
            else:
                is_same = given == kept
            if not is_same:
                yield name, kept, given

    def refuse_changes(self, options: TrainOptions, run: object) -> None:
        for change in self.changes(options):
            raise changed_option_error(run, *change)


def changed_option_error(run: object, name: str, kept: object, given: object) -> CorpusmillError:
    was = f"no {flag(name)}" if kept is None else f"{flag(name)} {kept}"
    return CorpusmillError(
        f"The run {run} began with {was}, and this call has {flag(name)} {given}. "
        "Leave that out to go on, or name another --out for a new run."
    )


def look_up(table: Mapping[str, T], name: str) -> T:
    """Find what a recipe names in the table of objectives, optimizers or schedules."""
    if name not in table:
        raise CorpusmillError(
            f"This run uses {name}, which this version of corpusmill does not have. "
            "Use the version that the run began with."
        )
    return table[name]


def absolute_if_local(name: str) -> str:
    """Make a path absolute, and leave a Hub name as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def public_name(name: str) -> str:
    """Give a Hub name in full, and of a path only the last part."""
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not os.path.exists(name)
    return name if is_hub_name else os.path.basename(name.rstrip("/"))


def model_digest(model: str) -> str:
    """Identify a configuration on disk by its content, and a family or Hub model by its name."""
    from corpusmill._model.families import FAMILIES

    given = Path(model).expanduser()
    for path in (given, given / "config.json"):
        if path.is_file() and model not in FAMILIES:
            return digest(read_bytes(path).split())
    return model
