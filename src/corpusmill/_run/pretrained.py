"""Any trained model: a run, finished or not, a checkpoint, a Hugging Face folder or a Hub name.

`open_pretrained` reads only the configuration, so that a wrong name is refused before any work.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.files import display_path
from corpusmill._base.hashing import digest
from corpusmill._base.ownership import CORPUS_MARKER, SELECTION_MARKER, RunFolder, find_run
from corpusmill._base.units import first_few
from corpusmill._corpus import open_documents
from corpusmill._model.building import convert_weights, fresh_model, load_weights
from corpusmill._model.configs import config_from_dict, load_config, longest_row
from corpusmill._model.families import family_of
from corpusmill._model.heads import Head, rescale_output
from corpusmill._parallel.ranks import Ranks
from corpusmill._run import adapting
from corpusmill._run.checkpoint_files import CheckpointReader, restore_weights
from corpusmill._run.checkpoints import Checkpoints
from corpusmill._run.folder import TEMPLATE_KEY, PromptTemplate, Run, RunState
from corpusmill._run.model_folders import edited_files, has_whole_model
from corpusmill._run.recipe import Embed, Lora, Recipe, Regress, Task
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder
from corpusmill._tokenize.tokenizer import Tokenizer, load_stored, load_tokenizer

MODEL_FORMS = "Name a run, a checkpoint, a Hugging Face folder or a model on the Hub."


class Weights(NamedTuple):
    """A model that is ready for use."""

    model: Any
    step: int | None = None  # A run's model stood so after this step.
    missing: tuple[str, ...] = ()  # These weights of the head were not stored, and are random.


class Pretrained(ABC):
    """A trained model that has not been loaded yet."""

    def __init__(self, name: str, option: str, config: Any) -> None:
        self.name = name
        self.described = f"{option} {name}"  # This starts a message about it.
        self.config = config

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @property
    def seq_len(self) -> int | None:
        """The longest row that the model knows, unless it sets no limit."""
        return longest_row(self.config)

    @property
    def prompt_template(self) -> PromptTemplate | None:
        """The --template that the model was trained on."""
        try:
            return msgspec.convert(getattr(self.config, TEMPLATE_KEY, None), PromptTemplate)
        except msgspec.ValidationError:  # It has none, or another tool's.
            return None

    @property
    def version(self) -> str:
        """Something that changes as a run trains on."""
        return ""

    @abstractmethod
    def load(self, console: Console, head: Head = "language", keep_dtype: bool = False) -> Weights:
        """Load the weights on the CPU. A run's model keeps the head that it was trained with."""

    def load_onto(
        self, device: torch.device, dtype: torch.dtype, console: Console, head: Head
    ) -> Weights:
        """Load a model for which main memory may have no room."""
        weights = self.load(console, head, keep_dtype=True)
        convert_weights(weights.model, device, dtype)
        return weights

    def require_language_model(self) -> None:
        """Refuse, without loading it, a model that is known to predict no tokens."""
        family_of(self.config)

    def load_language_model(self, console: Console) -> Weights:
        """Load a model that is to predict tokens as it is, without further training."""
        self.require_language_model()
        return self.require_head(self.load(console))

    def require_head(self, weights: Weights) -> Weights:
        if weights.missing:
            raise CorpusmillError(
                f"{self.described} has no language-model head, so it predicts no tokens. "
                "Name the model that it was made from; `finetune` takes this one as it is."
            )
        return weights


class HfModel(Pretrained):
    """A Hugging Face folder, or a model on the Hub."""

    def __init__(self, name: str, option: str, folder: Path | None = None) -> None:
        self.path = os.path.expanduser(folder or name)
        super().__init__(name, option, load_config(str(folder or name), option))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path)

    def load(self, console: Console, head: Head = "language", keep_dtype: bool = False) -> Weights:
        model, missing = load_weights(self.path, self.described, self.config, head, keep_dtype)
        return Weights(model, missing=missing)


class RunModel(Pretrained):
    """The model of a run: the finished one, the newest checkpoint's or a named checkpoint's."""

    def __init__(self, name: str, option: str, folder: RunFolder) -> None:
        self.run = Run(folder.path)
        self.state = state = self.run.read_state()
        if not state.recipe or not state.corpus or not state.has_saved:
            raise CorpusmillError(
                f"The run {self.run} has saved nothing yet. Let it train for longer."
            )
        super().__init__(name, option, config_from_dict(state.recipe.model.config))
        self.recipe = state.recipe
        self.corpus = state.corpus
        self.checkpoint = folder.checkpoint
        self._folder = folder

    @property
    def is_in_run(self) -> bool:
        """Whether there is a run around the weights, which a copied checkpoint lacks."""
        return self.checkpoint != self.run.path

    @cached_property
    def tokenizer(self) -> Tokenizer:
        info = self.corpus.tokenizer
        folder = self._folder.tokenizer()
        try:
            if folder == self.run.model:  # That copy may frame a text otherwise.
                return load_tokenizer(str(folder))
            if folder is None:
                corpus = open_documents(CorpusFolder(self.corpus.path))
                folder = corpus.corpus_folder.local_tokenizer(info)
            return load_stored(folder, info)
        except CorpusmillError:
            if self.is_in_run:
                remedy = "is damaged. Run its training command again to restore it"
            else:
                remedy = "is not in a checkpoint. Copy the run's folder tokenizer into this one"
            raise CorpusmillError(f"The tokenizer of {self.run} {remedy}.") from None

    @property
    def seq_len(self) -> int:
        return self.recipe.max_length

    @property
    def prompt_template(self) -> PromptTemplate | None:
        return self.corpus.template

    @property
    def version(self) -> str:
        names = (path.name for path in self.run.checkpoints.glob("step-*[0-9]"))
        newest = self.checkpoint.name if self.checkpoint else max(names, default="")
        if newest and self.state.has_ended and not self.checkpoint:  # The last may be pruned.
            newest = self.run.checkpoint(self.state.steps).name
        return digest(self.state.key, newest)

    @cached_property
    def is_finished(self) -> bool:
        """Whether this stands for the run's whole model/, with any changes that were made to it."""
        return not self.checkpoint and has_whole_model(self.run, self.state)

    @cached_property
    def edited_files(self) -> list[str]:
        """The files of a finished model that are not as the run wrote them."""
        finished = self.state.finished
        return edited_files(self.run.model, finished.files) if finished and self.is_finished else []

    def load(self, console: Console, head: Head = "language", keep_dtype: bool = False) -> Weights:
        return self._load(console, keep_dtype, adapting.model_to_merge)

    def load_onto(
        self, device: torch.device, dtype: torch.dtype, console: Console, head: Head
    ) -> Weights:
        build = partial(adapting.model_to_merge_on, device, dtype == torch.float32)
        weights = self._load(console, True, build)
        convert_weights(weights.model, device, dtype)
        return weights

    def _load(
        self, console: Console, keep_dtype: bool, build_adapted: Callable[[RunState, Any], Any]
    ) -> Weights:
        state, head = self.state, self.recipe.objective.head
        has_only_model = self.run.model.is_dir() and not any(self.run.checkpoints.glob("step-*"))
        if self.is_finished or (has_only_model and not self.checkpoint):
            if self.edited_files:
                names = first_few(self.edited_files)
                console.say(f"Using {display_path(self.run.model)} with the changes to {names}.")
            path = str(self.run.model)
            model, _ = load_weights(path, self.described, self.config, head, keep_dtype)
            finished = state.finished
            return Weights(model, finished.step_of_weights if finished else state.steps)
        if is_adapted := isinstance(self.recipe.start.origin, Lora):
            model = build_adapted(state, load_to_adapt(self.recipe))
        else:
            model = fresh_model(self.config, self.recipe.seed, head)
        if self.checkpoint:
            step = self._restore(model, self.checkpoint)
        else:
            checkpoints = Checkpoints(self.run, state, Ranks(), console)
            step = checkpoints.restore(partial(restore_weights, model), state.scheduler).step
            console.say(f"{self.run}: using the checkpoint of step {step:,} of {state.steps:,}.")
        if is_adapted:
            model = adapting.merge(model)
        if isinstance(task := self.recipe.objective, Regress):
            rescale_output(model, task.scale, task.mean)
        if head == "language":
            family_of(self.config).prepare_for_saving(model, self.recipe.start.init_type)
        return Weights(model.eval(), step)

    def _restore(self, model: Any, checkpoint: Path) -> int:
        try:
            reader = CheckpointReader(checkpoint).require_of_run(self.state.key)
            restore_weights(model, reader)
        except DamagedError as error:
            raise CorpusmillError(
                f"{error} Name another checkpoint, or the run for its newest whole one."
            ) from None
        return reader.header.step

    def require_language_model(self) -> None:
        if isinstance(self.recipe.objective, Embed):
            raise CorpusmillError(
                f"{self.described} is an embedder, so it predicts no tokens. Use it with "
                "`corpusmill search`, or score it with `corpusmill eval --test FILE`."
            )
        if isinstance(self.recipe.objective, Task):
            raise CorpusmillError(
                f"{self.described} was fine-tuned to give labels, so it predicts no tokens. "
                "To score it on a file, give --test FILE to `corpusmill eval`."
            )


def open_pretrained(name: str, option: str = "The model") -> Pretrained:
    """`option` is the flag that gave the name, for messages."""
    if folder := find_run(name):
        return RunModel(name, option, folder)
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        raise CorpusmillError(f"{option} {name} is a file. {MODEL_FORMS}")
    if any(Path(path, marker).exists() for marker in (CORPUS_MARKER, SELECTION_MARKER)):
        raise CorpusmillError(f"{option} {name} is a corpus, and not a model. {MODEL_FORMS}")
    return HfModel(name, option)


def open_to_train(name: str, option: str = "--init") -> Pretrained:
    """A finished run stands for its model folder here, with any changes that were made to it."""
    found = open_pretrained(name, option)
    if isinstance(found, RunModel) and found.is_finished:
        return HfModel(name, option, found.run.model)
    return found


def config_of(name: str, option: str) -> Any:
    """Load the configuration of a run, a folder, a config.json or a Hub model."""
    return open_to_train(name, option).config if find_run(name) else load_config(name, option)


def load_to_adapt(recipe: Recipe) -> Any:
    """Load the model that a run with --lora keeps frozen."""
    assert recipe.start.init
    source = open_to_train(recipe.start.init)
    trained, _, missing = source.load(SilentConsole(), keep_dtype=True)
    if missing:
        raise CorpusmillError(
            f"{source.described} has no language-model head, which --lora would leave untrained. "
            "Leave out --lora."
        )
    return trained


def open_run(name: str) -> RunModel:
    """Open what must be a run or one of its checkpoints."""
    return RunModel(name, "The run", find_run(name) or RunFolder(Run(name).path))


def run_behind(model: Pretrained) -> RunModel | None:
    """Return the run of a model, also of one that was named by the run's folder model/."""
    if isinstance(model, RunModel):
        return model
    path = Path(model.name).expanduser().absolute()
    with suppress(CorpusmillError):
        if path.name == "model" and find_run(str(path.parent)):
            return open_run(str(path.parent))
    return None


def corpora_of(model: RunModel) -> list[Documents]:
    """Open the versions that a run began on."""
    return [
        open_documents(model.run.corpus_folder(path, entry.fingerprint), entry.fingerprint)
        for path, entry in zip(model.corpus.paths, model.recipe.data.corpora, strict=True)
    ]
