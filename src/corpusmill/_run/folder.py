"""The run folder: where its files lie, and the state that says what the run is."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import (
    display_path,
    read_bytes,
    refuse_newer,
    remove_abandoned,
    write_bytes,
)
from corpusmill._base.hashing import digest
from corpusmill._base.heartbeat import Heartbeat
from corpusmill._base.ownership import (
    CHECKPOINT_MARKER,
    RUN_MARKER,
    STARTING,
    find_run,
    refuse_foreign,
    refuse_part_of_run,
    state_files,
)
from corpusmill._corpus import open_documents
from corpusmill._run import migrations
from corpusmill._run.recipe import Recipe, Task
from corpusmill._run.schedules import Decay, Scheduler, schedule_of
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.selected import Curation
from corpusmill._tokenize.tokenizer import TokenizerInfo

FORMAT = 2
CARD = "README.md"
TEMPLATE_KEY = "prompt_template"  # A saved model's config.json has its template under this.
_CHECKPOINT_NAME = re.compile(r"step-(\d{8,})")


class Execution(msgspec.Struct, frozen=True):
    """How a run is computed on its machine. A resumed run that uses the same stays bit for bit."""

    device: str
    precision: str
    micro_batch_size: int
    recompute: bool  # Activations are computed again in the backward pass, to save memory.
    parallel: str | None = None
    ranks: int = 1
    kernels: tuple[str, ...] = ()
    machine: str = ""  # The choices were made for this device, with these libraries.
    kernels_chosen_for: int = 0  # The run had so many steps then. It is 0 if none were to be tried.
    has_shrunk: bool = False  # The micro-batch is smaller than planned, because memory ran out.

    def as_json(self) -> dict[str, Any]:
        shown = ("device", "precision", "micro_batch_size", "recompute", "parallel", "ranks")
        return {name: getattr(self, name) for name in shown} | {"kernels": list(self.kernels)}

    def describe(self) -> str:
        text = f"{self.precision} on {self.device}"
        if self.parallel:
            text += f", {self.parallel} over {self.ranks} ranks"
        text += f", micro-batch {self.micro_batch_size}"
        if self.recompute:
            text += ", activations recomputed"
        if self.kernels:
            text += f", with {', '.join(self.kernels)}"
        return text


class FinishedModel(msgspec.Struct, omit_defaults=True):
    """What model/ and adapter/ held when they were written."""

    steps: int  # It is 0 from when adapter/ is written until model/ is.
    files: dict[str, str]  # It maps each file's name to its checksum.
    # If the best weights were kept in place of the last, they are this step's. 0 stands for --init.
    step: int | None = None
    adapter: dict[str, str] = {}  # These are the `files` of adapter/, where they are known.

    @property
    def step_of_weights(self) -> int:
        return self.steps if self.step is None else self.step


class PromptTemplate(msgspec.Struct, omit_defaults=True):
    """The --template of a run's corpus, and what else its prompts must know of the training."""

    text: str
    train_on: list[str] = []
    cut_field: list[str] = []
    cut_side: str = "start"
    # A space before the trained field is mostly a token of its own, which the model is given.
    has_lone_space: bool = False


class Addition(msgspec.Struct, frozen=True):
    """More of the input, which a run took once it had come some way in its sample."""

    fingerprint: str  # This version has only the new documents,
    whole: str  # and this one has them after all the earlier ones.
    position: int  # The run had come so far in its training order.


class SamplePlan(msgspec.Struct):
    """The slices of its input that `pretrain` takes. It is stored before they are prepared."""

    text: str  # These digests tell which input and tokenizer, and which length, it was made for.
    length: str
    seed: int
    shares: list[float]  # Each slice ends here, and the last at 1 if the run has all its input.
    pending: float | None = None  # A further slice, which ends here, has been begun.


class SampleInfo(msgspec.Struct):
    """How much of its input a corpus has."""

    share: float
    unsampled: int  # So many records were not taken.


class CorpusInfo(msgspec.Struct):
    """The corpora that a run began on. The counts cover all of them, and any additions."""

    path: str
    documents: int
    tokens: int
    tokenizer: TokenizerInfo
    other_paths: list[str] = []
    has_chats: bool = False
    curation: list[Curation] = []  # Each corpus that is a selection has an entry.
    sources: list[str] = []  # These are the first few inputs' names, without their folders.
    template: PromptTemplate | None = None
    samples: list[SampleInfo] = []  # Each corpus that has only a part of its input has an entry.

    @property
    def paths(self) -> list[str]:
        return [self.path, *self.other_paths]


class TimeBudget(msgspec.Struct):
    """The seconds that --budget gives a run, and those that had gone when the state was written."""

    seconds: float
    spent: float = 0


class Commands(msgspec.Struct):
    """How a run was made, and how to make another like it."""

    name: str  # It is train, pretrain or finetune.
    folder: str  # The first call's paths start here.
    lines: list[str]  # These are the calls that have trained, as they would be typed.
    arguments: dict[str, Any]  # These two go by their keys in a --config file.
    options: dict[str, Any]
    caveats: list[str] = []  # Each names something of the first call that could not be kept.


class RunState(msgspec.Struct, kw_only=True):
    """The content of corpusmill-run.json."""

    format: int = FORMAT
    source_options: dict[str, Any] | None = None  # `pretrain` made its corpus from these.
    corpus: CorpusInfo | None = None
    recipe: Recipe | None = None
    key: str = ""  # A checkpoint, an export or a repository is known to be this run's by this.
    steps: int = 0
    parameters: int = 0
    execution: Execution | None = msgspec.field(default=None, name="choices")
    has_saved: bool = False  # With this, losing every checkpoint cannot pass for a fresh start.
    finished: FinishedModel | None = None
    decay: Decay | None = None
    budget: TimeBudget | None = None
    init_digest: str = ""  # LoRA, DPO and an embedder need the weights of the start again later.
    planned_device: str | None = None
    commands: Commands | None = None
    sample: SamplePlan | None = None
    additions: list[Addition] = []  # They are versions in the folder of the run's one corpus.

    @property
    def versions(self) -> list[tuple[str, str]]:
        """The path and the fingerprint of each corpus, and then of each addition."""
        assert self.recipe
        assert self.corpus
        fingerprints = (entry.fingerprint for entry in self.recipe.data.corpora)
        added = [(self.corpus.path, addition.fingerprint) for addition in self.additions]
        return [*zip(self.corpus.paths, fingerprints, strict=True), *added]

    @property
    def device(self) -> str | None:
        """The kind of device that the run was last on, or that its vocabulary was sized for."""
        return self.execution.device if self.execution else self.planned_device

    @property
    def scheduler(self) -> Scheduler:
        """The run's length, of which the state is the one owner, and its learning rates."""
        assert self.recipe
        return Scheduler(schedule_of(self.recipe.schedule), self.steps, self.decay)

    @scheduler.setter
    def scheduler(self, scheduler: Scheduler) -> None:
        self.steps, self.decay = scheduler.steps, scheduler.decay

    @property
    def has_ended(self) -> bool:
        """Whether model/ was written at the run's present length."""
        return bool(self.finished and self.finished.steps == self.steps)

    def adopt(self, recipe: Recipe) -> None:
        if recipe is not self.recipe:
            self.recipe, self.key = recipe, digest(recipe)

    def require_same_init(self, found: str) -> None:
        """Note the digest of the weights of --init. Once the run has saved, they must stay."""
        if self.has_saved and self.init_digest not in ("", found):
            assert self.recipe
            raise CorpusmillError(
                f"The weights of --init {self.recipe.start.init} have changed since this run "
                "began, and it still needs them. Put them back, or name another --out for a new "
                "run."
            )
        self.init_digest = found

    def refuse_if_fine_tuned(self, run: "Run") -> None:
        """Keep `train` and `pretrain` out of a folder that belongs to `finetune`."""
        if self.recipe and isinstance(self.recipe.objective, Task):
            raise CorpusmillError(
                f"The run {run} was made by `finetune`. Go on with that command, "
                "or name another --out."
            )


class Run:
    """A run folder, which need not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.state_file = self.path / RUN_MARKER
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.spikes = self.path / "spikes.jsonl"
        self.plot = self.path / "loss.svg"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.references = self.path / "references.jsonl"
        self.tokenizer = self.path / "tokenizer"
        self.corpus = self.path / "corpus"
        self.selection = self.path / "selection"
        self.evaluations = self.path / "evaluations"
        self.options = self.path / "options.yaml"
        self.time = self.path / "time.json"
        self.starting = self.path / STARTING
        self.beat = self.path / "heartbeat.json"
        self.ending = self.path / "ending.json"

    def __str__(self) -> str:
        return display_path(self.path)

    def heartbeat(
        self, console: Console, on_beat: Callable[[bool], None] | None = None
    ) -> Heartbeat:
        return Heartbeat(self.beat, f"the run {self}", console, on_beat)

    def corpus_folder(self, path: str, fingerprint: str) -> CorpusFolder:
        """Find a corpus that the run began on at `path`. One inside the run has moved with it."""
        inside = map(CorpusFolder, (self.corpus, self.selection))
        return next((f for f in inside if f.version(fingerprint).exists()), CorpusFolder(path))

    def open_versions(self, state: RunState) -> list[Documents]:
        """Open all that the run trains on."""
        return [open_documents(self.corpus_folder(path, f), f) for path, f in state.versions]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def started_steps(self) -> set[int]:
        names = (_CHECKPOINT_NAME.fullmatch(path.name) for path in self.checkpoints.glob("step-*"))
        return {int(name[1]) for name in names if name}

    def committed_steps(self) -> list[int]:
        """List them, newest first. A folder with only shards is what a kill left, and no damage."""
        markers = (CHECKPOINT_MARKER, RUN_MARKER)
        return [
            step
            for step in sorted(self.started_steps(), reverse=True)
            if any((self.checkpoint(step) / name).exists() for name in markers)
        ]

    def has_saved(self, state: RunState) -> bool:
        """Return whether anything was saved under the state's recipe, which must then stay."""
        return bool(state.recipe) and (state.has_saved or any(self.checkpoints.glob("step-*")))

    def read_state(self) -> RunState:
        paths = state_files(self.path)
        if not paths:
            what = "is not a run" if self.path.exists() else "does not exist"
            raise CorpusmillError(f"{self} {what}. Name the --out folder of `train` or `pretrain`.")
        for path in paths:
            try:
                values = msgspec.json.decode(read_bytes(path), type=dict[str, Any])
                refuse_newer(values["format"], FORMAT, f"The run {self}")
                return msgspec.convert(migrations.upgraded_state(values), RunState)
            except (ValueError, LookupError, TypeError):
                continue
        raise CorpusmillError(
            f"{display_path(self.state_file)} is damaged, and no checkpoint has a copy. If a drive "
            "is still uploading it, wait; otherwise name another --out to start again."
        )

    def read_state_or_new(self) -> RunState:
        """Return an empty state for a new run, unless the folder holds someone's other files."""
        if state_files(self.path):
            return self.read_state()
        refuse_part_of_run(self.path)
        refuse_foreign(self.path, RUN_MARKER, "a run")
        return RunState()

    def write_state(self, state: RunState, folder: Path | None = None) -> None:
        """Write the state into the run, or a copy of it into a checkpoint's `folder`."""
        data = msgspec.json.format(msgspec.json.encode(state)) + b"\n"
        write_bytes((folder or self.path) / RUN_MARKER, data)

    def create(self, state: RunState) -> None:
        """Mark the folder as a run, if it is not one yet. That comes before any other file."""
        if not self.state_file.exists():
            self.write_state(state)

    def remove_temporary_files(self) -> None:
        """Clear away what killed calls left half written."""
        for folder in (self.path, self.checkpoints, self.tokenizer):
            remove_abandoned(folder.glob("*.tmp"))


def parent_of(recipe: Recipe) -> Path | None:
    """Return the run that the start leads to, if that is a run and is still there."""
    if not recipe.start.source:
        return None
    path = Path(recipe.start.source)
    # A checkpoint or a model may be gone, while its run is still there.
    if path.parent.name == "checkpoints":
        path = path.parent.parent
    elif path.name == "model":
        path = path.parent
    folder = find_run(recipe.start.source) or find_run(str(path))
    return folder.path if folder else None
