"""A run's recipe: all that decides its result, except the number of steps.

It is chosen in the run's first call and then kept. These structs say what a run is, for the viewer
and the card too, so they need no torch. What a start and an objective do in training is in
`_train/starts.py` and `_train/objectives.py`.
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import first_few
from corpusmill._rows.settings import DocumentSettings, ObjectiveName, Packing

T = TypeVar("T")
RecipeName = Literal["tuned", "classic"]
TaskName = Literal["classify", "multilabel", "tag", "regress", "embed"]
Pooling = Literal["mean", "cls", "lasttoken", "max"]
Facts = dict[str, str]  # These are rows of the model card.
Quote = Callable[[str], str]  # It makes a user's text safe for the card.

LENGTHS = ("steps", "tokens", "epochs", "budget")  # These options are outside the recipe.
MAX_GRAD_NORM = 1.0
OPTIMIZER_TITLES = {
    "adamw": "AdamW, weight decay {weight_decay:g}",
    "adamw-fast-head": "AdamW, weight decay {weight_decay:g}, "
    "{lr_scale:g} times the learning rate for the last layer",
    "adamw-transfer": "AdamW, weight decay {weight_decay:g}, {lr_scale:g} times the learning rate "
    "for the head",
    "muon": "Muon for the layers' matrices, and for the rest AdamW, weight decay {weight_decay:g}, "
    "{lr_scale:g} times the learning rate for embeddings",
}
_MOST_LABELS_SHOWN = 100


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The architecture."""

    name: str  # This is --model as it was given.
    digest: str = ""  # It tells whether that name still stands for the same thing.
    size: str
    config: dict[str, Any]
    dropout: float | None = None  # This is --dropout, which `config` holds too.


class Embedding(msgspec.Struct, frozen=True, kw_only=True):
    """How a model makes a text's vector, in the terms of sentence-transformers."""

    pooling: Pooling = "mean"
    pools_prompt: bool = True
    normalizes: bool = True
    lowercases: bool = False
    prompts: dict[str, str] = {}
    default_prompt: str | None = None  # This is the name of the one for texts that have no other.

    def _prompt(self, *names: str) -> str:
        found = (self.prompts.get(name or "") for name in (*names, self.default_prompt))
        return next(filter(None, found), "")

    @property
    def query_prompt(self) -> str:
        return self._prompt("query")

    @property
    def passage_prompt(self) -> str:
        return self._prompt("document", "passage", "corpus")


class EmbedderSpec(msgspec.Struct, frozen=True):
    """What makes an embedder of an encoder's weights."""

    embedding: Embedding
    max_length: int  # A window has so many tokens.


class _Start(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """Where the weights come from. Each kind also has these three:

    init       the trained model that the weights go back to, if there is one
    init_type  its model type
    source     the model or checkpoint that the first step begins from, if there is one
    """

    @property
    def origin(self) -> "_Start":
        """The start that decides how the model is built. A branch has its parent's."""
        return self

    def options(self) -> dict[str, Any]:
        return {}


class Fresh(_Start, frozen=True, kw_only=True, tag="fresh"):
    """Random weights: the tuned recipe's, or those of `transformers`."""

    is_tuned: bool
    counted_tokens: int = 0  # The token vectors follow from the neighbours in so much of the text.
    init: ClassVar[None] = None
    init_type: ClassVar[None] = None
    source: ClassVar[None] = None

    def facts(self, quote: Quote) -> Facts:
        return {"Started from": "fresh weights" + ", by the tuned recipe" * self.is_tuned}


class _Trained(_Start, frozen=True, kw_only=True):
    """A start that takes weights from a trained model, its source."""

    license: dict[str, str] = {}  # These are the keys of the source's card that state it.
    ancestor: str = ""  # If the source was trained here from another model, this is that one.
    embedder: EmbedderSpec | None = None  # A masked model goes on embedding as its source did.

    def _lineage(self, source: str, quote: Quote) -> Facts:
        names = {"Started from": source, "Goes back to": self.ancestor}
        facts = {row: quote(re.sub(r"\s", "_", public_name(x))) for row, x in names.items() if x}
        if stated := self.license.get("license_name") or self.license.get("license"):
            facts["Its licence"] = f"{quote(stated)}, which binds this model"
        return facts


class Init(_Trained, frozen=True, kw_only=True, tag="init"):
    """The weights of a trained model."""

    init: str
    init_type: str

    @property
    def source(self) -> str:
        return self.init

    def options(self) -> dict[str, Any]:
        return {"init": self.init}

    def facts(self, quote: Quote) -> Facts:
        return self._lineage(self.init, quote)


class Lora(Init, frozen=True, kw_only=True, tag="lora"):
    """A trained model that stays frozen, with new adapters."""

    rank: int
    alpha: float
    trains_embeddings: bool  # The corpus has tokens that the model has not learnt.

    def options(self) -> dict[str, Any]:
        return {"init": self.init, "lora": self.rank}

    def facts(self, quote: Quote) -> Facts:
        return super().facts(quote) | {"Adapters": f"LoRA of rank {self.rank}, merged"}


class NewHead(Init, frozen=True, kw_only=True, tag="new-head"):
    """A trained model below a new head, for `finetune`."""

    freezes_embeddings: bool
    adds_pooling_layer: bool = False


class Transfer(_Trained, frozen=True, kw_only=True, tag="transfer"):
    """Whatever fits of a trained model: its lowest layers, or else only its token vectors."""

    source: str
    source_type: str
    source_layers: int
    layers: int  # So many were taken.
    has_head: bool
    vocabulary: Literal["kept", "trimmed", "replaced"]
    counted_tokens: int = 0  # See `Fresh`.

    @property
    def init(self) -> str | None:
        return self.source if self.layers else None

    @property
    def init_type(self) -> str | None:
        return self.source_type if self.layers else None

    def options(self) -> dict[str, Any]:
        return {"transfer": self.source}

    def taken(self) -> str:
        if not self.layers:
            return "only its token vectors, projected"
        layers = f"the lowest {self.layers} of its {self.source_layers} layers"
        if self.layers == self.source_layers:
            layers = f"all of its {self.layers} layers"
        vectors = {
            "kept": "its token vectors",
            "trimmed": "the vectors of the tokens that are kept",
            "replaced": "its token vectors, combined into those of the new tokens",
        }
        head = "its head" if self.has_head else "no head, as it has none"
        return f"{layers}; {vectors[self.vocabulary]}; {head}"

    def facts(self, quote: Quote) -> Facts:
        facts = self._lineage(self.source, quote)
        facts.setdefault("Its licence", "not known")
        return facts | {"Taken from it": self.taken()}


class Branch(_Start, frozen=True, kw_only=True, tag="branch"):
    """A checkpoint of another run, its parent, with the optimizer's state."""

    given: str  # This is --branch, made absolute.
    source: str
    parent_key: str
    parent_start: "Start"
    steps_left: int  # The parent had so many to go, at this run's batch size.

    @property
    def origin(self) -> _Start:
        return self.parent_start.origin

    @property
    def init(self) -> str | None:
        return self.parent_start.init

    @property
    def init_type(self) -> str | None:
        return self.parent_start.init_type

    def options(self) -> dict[str, Any]:
        return self.parent_start.options() | {"branch": self.given}

    def facts(self, quote: Quote) -> Facts:
        checkpoint = Path(self.source)
        place = f"{quote(checkpoint.name)} of {quote(checkpoint.parent.parent.name)}, as a branch"
        return self.parent_start.facts(quote) | {"Started from": place}


Start = Fresh | Init | Lora | NewHead | Transfer | Branch


class CorpusEntry(msgspec.Struct, frozen=True):
    """One of a run's corpora. Without weights, they are mixed by their sizes."""

    fingerprint: str
    weight: float | None = None


class PackedAttention(msgspec.Struct, frozen=True):
    """How the model attends in a packed row."""

    keeps_documents_apart: bool = False
    gap: int = 0
    counts_on: bool = False  # A masked model's positions run on from one document into the next.


class DataSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The corpora, and how they become rows and batches."""

    corpora: list[CorpusEntry] = []
    tokenizer: str = ""  # This is the tokenizer's identity.
    seq_len: int
    batch_size: int
    packing: Packing = "none"
    attention: PackedAttention = PackedAttention()
    per_document: DocumentSettings = DocumentSettings()
    # Truncation leaves a prompt a quarter of its row, and leaves out a pair that it makes a tie.
    careful_cuts: bool = True
    unpadded_length: int | None = None  # If padding is not computed, a row has this on average.
    useful_passes: int | None = None  # A budget ends after so many passes over the text.
    orders: list[tuple[int, int]] = []  # Each corpus may go on with this seed, from this position.

    @property
    def mean_length(self) -> int:
        """The tokens that are computed for a row."""
        return self.unpadded_length or self.seq_len


class _Objective(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """What the model learns to predict."""

    head: ClassVar[Literal["language", "classify", "tag", "none"]] = "language"
    # The rows of a corpus are laid out and labelled as for this objective. "mlm" needs a masked
    # model, and the others need a causal one.
    rows_like: ClassVar[ObjectiveName] = "causal"
    has_pairs: ClassVar[bool] = False  # A row is a chosen and a rejected answer.

    router_loss_weight: float | None = None  # Experts add so much of their load-balancing loss.
    sampled_logits: int | None = None  # Training takes its softmax over so many tokens.

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)

    def options(self) -> dict[str, Any]:
        return {"objective": self.name}

    def row_settings(self, is_validation: bool) -> dict[str, Any]:
        """Return the `RowSettings` that only this objective has."""
        return {}


class NextToken(_Objective, frozen=True, kw_only=True, tag="causal"):
    def facts(self, quote: Quote) -> Facts:
        return {"Objective": "next token"}


class FillInTheMiddle(_Objective, frozen=True, kw_only=True, tag="fim"):
    rows_like = "fim"

    def facts(self, quote: Quote) -> Facts:
        return {"Objective": "fill-in-the-middle"}


class Masked(_Objective, frozen=True, kw_only=True, tag="mlm"):
    rows_like = "mlm"

    mask_probability: float = 0.15
    whole_word: bool = False
    validation_probability: float | None = None  # Without it, those rows are masked like the rest.

    def options(self) -> dict[str, Any]:
        return super().options() | self.row_settings(is_validation=False)

    def row_settings(self, is_validation: bool) -> dict[str, Any]:
        probability = (is_validation and self.validation_probability) or self.mask_probability
        return {"mask_probability": probability, "whole_word": self.whole_word}

    def facts(self, quote: Quote) -> Facts:
        unit = ", in whole words" * self.whole_word
        return {"Objective": f"masked, {self.mask_probability:.0%} of tokens{unit}"}


class Dpo(_Objective, frozen=True, kw_only=True, tag="dpo"):
    has_pairs = True

    beta: float = 0.1

    def options(self) -> dict[str, Any]:
        return super().options() | {"beta": self.beta}

    def facts(self, quote: Quote) -> Facts:
        return {"Objective": f"preferences (DPO), beta {self.beta:g}"}


class Task(_Objective, frozen=True, kw_only=True):
    """An objective of `finetune`, which trains on a file of examples and not on a corpus."""

    unit: ClassVar[str] = "text"  # Each of these has a label.

    labels: list[str]  # A label's id is its index here.
    text_keys: list[str]  # These two name the columns that were read.
    label_key: str
    epochs: int
    max_length: int  # A longer text is truncated, and a longer sentence of tagged words is split.

    def options(self) -> dict[str, Any]:
        return {"task": self.name, "epochs": self.epochs, "seq_len": self.max_length}

    def facts(self, quote: Quote) -> Facts:
        return {
            "Objective": f"one of {len(self.labels)} labels for each {self.unit}",
            "Labels": first_few(list(map(quote, self.labels)), _MOST_LABELS_SHOWN),
        }


class Classify(Task, frozen=True, kw_only=True, tag="classify"):
    head = "classify"


class MultiLabel(Task, frozen=True, kw_only=True, tag="multilabel"):
    head = "classify"

    def facts(self, quote: Quote) -> Facts:
        objective = f"any of {len(self.labels)} labels for each text: those with a score over 0.5"
        return super().facts(quote) | {"Objective": objective}


class Regress(Task, frozen=True, kw_only=True, tag="regress"):
    head = "classify"

    # The model learns (number - mean) / scale. Its last layer undoes that once it is delivered.
    mean: float = 0.0
    scale: float = 1.0

    def facts(self, quote: Quote) -> Facts:
        return {"Objective": f"a number for each text: {quote(self.label_key)}"}


class Tag(Task, frozen=True, kw_only=True, tag="tag"):
    head = "tag"
    unit = "word"

    any_scheme: bool = False  # Tags such as M-LOC or PER_B mark entities too, and not only B-LOC.


class Embed(Task, frozen=True, kw_only=True, tag="embed"):
    """Its `text_keys` are of the query, the passage and any hard negatives. It has no labels."""

    head = "none"

    embedding: Embedding = Embedding()
    negatives: int = 0  # A pair has at most so many hard negatives.
    scale: float = 20.0  # A cosine times this is a logit.

    @property
    def pairs_pieces(self) -> bool:
        """Whether the text had no pairs, so that pieces of a document stand in for them."""
        return len(self.text_keys) < 2

    def facts(self, quote: Quote) -> Facts:
        pairs = "pieces of one document" if self.pairs_pieces else "queries and their passages"
        negatives = "in-batch and hard negatives" if self.negatives else "in-batch negatives"
        prompts = self.embedding.prompts.items()
        return {
            "Objective": f"contrastive, on {pairs}, with {negatives}",
            "Pooling": self.embedding.pooling,
            "Prompts": ", ".join(f"{quote(name)}: {quote(text)}" for name, text in prompts),
        }


Objective = (
    NextToken | FillInTheMiddle | Masked | Dpo | Classify | MultiLabel | Regress | Tag | Embed
)


class OptimizerSpec(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    weight_decay: float
    lr_scale: float = 1.0  # Muon's embeddings, or a new head, get so many times the learning rate.
    table_scale: float = 1.0  # Trained token vectors get so many times the learning rate.
    # Under --transfer, so many layers were trained before, and stay as they are for some steps.
    trained_layers: int = 0
    frozen_steps: int = 0
    others_scale: float = 1.0  # Beside Muon, norms, biases and the head get so many times it.
    iterations: int = 5  # Muon takes so many to orthogonalize.

    def describe(self) -> str:
        name = "adamw" if (self.name, self.lr_scale) == ("adamw-fast-head", 1) else self.name
        title = OPTIMIZER_TITLES.get(name, name).format(**asdict(self))
        if name == "muon" and self.others_scale != 1:
            title += f", {self.others_scale:g} times for norms, biases and the head"
        if self.table_scale != 1:
            title += f", {self.table_scale:g} times for token vectors"
        return f"{title}, gradient norm clipped at {MAX_GRAD_NORM:g}"


class ScheduleSpec(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    lr: float
    warmup_steps: int
    earlier_steps: int = 0  # The schedule and the seeds of dropout count on from so many steps.


class SheetSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A sheet of questions, whose answers the run is to give as they are written."""

    records: int
    contradictions: int  # So many cannot be learnt, as their question has another answer too.
    context: int  # The model is made for texts of this length, though its rows are shorter.
    # A template's space joins a word, but may be a token of its own before a number. A prompt
    # cannot know which, so the model learns to write these tokens too.
    spaces: list[int] = []


class ValidationSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What is held out, how it is measured, and which model the run delivers."""

    fraction: float = 0.0
    # This is --validation-fraction, where that would have held out what an earlier run has learnt.
    asked_fraction: float | None = None
    seed: int | None = 0  # With None, the seed of training also picks the rows.
    rows: int | None = None  # By default there are as many as suit the batch size.
    every: int | None = None  # This takes the place of --eval-every's default, if it is lower.
    # The model with the lowest validation loss is delivered, if the last one's is higher by more
    # than this share. With None, the last is always delivered.
    best_margin: float | None = None
    start_competes: bool = False  # The model that the run began with may be the one delivered.
    sheet: SheetSpec | None = None  # With this, the run is judged on what it trains on.


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """The options of a run, with every default filled in."""

    name: RecipeName  # These defaults were used.
    seed: int
    model: ModelSpec
    start: Start
    data: DataSpec
    objective: Objective
    optimizer: OptimizerSpec
    schedule: ScheduleSpec
    validation: ValidationSpec
    # Many passes have raised these: "weight_decay", and values of the configuration. They were so.
    unregularized: dict[str, float] = {}

    @property
    def max_length(self) -> int:
        """The longest text that the model is made for."""
        if isinstance(self.objective, Task):
            return self.objective.max_length
        sheet = self.validation.sheet
        return max(self.data.seq_len, sheet.context if sheet else 0)

    @property
    def embedder(self) -> EmbedderSpec | None:
        if isinstance(self.objective, Embed):
            return EmbedderSpec(self.objective.embedding, self.objective.max_length)
        origin = self.start.origin
        return origin.embedder if isinstance(origin, _Trained) else None

    @property
    def learns_answers(self) -> bool:
        """Whether the model is to give its records' answers as written, and not learn a style."""
        return self.validation.sheet is not None

    def options(self) -> dict[str, Any]:
        """Return the values of the options that a later call must not change, by their names."""
        model, data, validation = self.model, self.data, self.validation
        return {
            "model": model.name,
            "size": model.size,
            "recipe": self.name,
            **dict.fromkeys(("init", "transfer", "branch", "lora", "beta")),
            **self.start.options(),
            "seq_len": data.seq_len,
            **self.objective.options(),  # A task has a --seq-len of its own.
            "batch_size": data.batch_size,
            "lr": self.schedule.lr,
            "warmup_steps": self.schedule.warmup_steps,
            "weight_decay": self.optimizer.weight_decay,
            "dropout": model.dropout,
            "seed": self.seed,
            "packing": data.packing,
            "validation_fraction": validation.asked_fraction or validation.fraction,
            **asdict(data.per_document),
        }

    def with_options(self, values: Mapping[str, Any]) -> Self:
        """Put in those values that are one field of one part, and ignore the others."""

        def filled(part: T, *names: str) -> T:
            own = {name: values[name] for name in names if name in values}
            return replace(part, **own)  # type: ignore[type-var]

        fraction = values.get("validation_fraction", self.validation.fraction)
        return replace(
            self,
            data=filled(self.data, "seq_len", "batch_size", "packing"),
            objective=filled(self.objective, *self.objective.__struct_fields__),
            optimizer=filled(self.optimizer, "weight_decay"),
            schedule=filled(self.schedule, "lr", "warmup_steps"),
            validation=replace(self.validation, fraction=fraction),
        )


def look_up(table: Mapping[str, T], name: str) -> T:
    """Find what a recipe names in the table of optimizers or schedules."""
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
