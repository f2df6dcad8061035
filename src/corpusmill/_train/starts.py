"""Starts: how a run's model is built, and which weights it has before the first step.

To add one, write its struct in `_run/recipe.py`, its class here with a row in `STARTERS`, and the
option that asks for it in `settings.py`.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.hashing import seed_of
from corpusmill._model import lora
from corpusmill._model.building import copy_weights, fresh_model
from corpusmill._model.configs import Architecture, choose_config, config_from_dict
from corpusmill._model.families import family_of
from corpusmill._model.initial_weights import (
    set_initial_weights,
    set_output_bias,
    set_token_vectors,
)
from corpusmill._model.pooling import pool_in_last_layer
from corpusmill._model.transfer import carry_layers, carry_vectors
from corpusmill._parallel.shards import edit_in_full, move_model
from corpusmill._run import adapting
from corpusmill._run.checkpoint_files import CheckpointReader, stored_shards
from corpusmill._run.data import RunData
from corpusmill._run.folder import RunState
from corpusmill._run.lineage import with_lineage
from corpusmill._run.pretrained import (
    Pretrained,
    config_of,
    load_to_adapt,
    open_pretrained,
    open_to_train,
)
from corpusmill._run.recipe import (
    Branch,
    Fresh,
    Init,
    Lora,
    NewHead,
    Recipe,
    Transfer,
    absolute_if_local,
)
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary
from corpusmill._train import transferring
from corpusmill._train.autotune.workload import Workload
from corpusmill._train.settings import CallSettings, RecipeSettings, TrainOptions
from corpusmill._train.step import Trainer
from corpusmill._train.training_state import restore_state
from corpusmill._vocabulary.matching import Matcher

# With the same alpha at every rank, one learning rate suits them all.
_LORA_ALPHA, _LORA_LR_FACTOR = 32.0, 5


class Starter:
    """What one kind of start does. All ranks call its methods together."""

    option = ""  # This option of `train` asks for it.

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @classmethod
    def choose_config(cls, given: RecipeSettings, size_name: str | None) -> Architecture:
        return choose_config(given.model, size_name, given.init, config_of)

    @classmethod
    def check_options(cls, options: TrainOptions, config: Any) -> None:
        """Refuse what it cannot go with, as far as that needs no corpus."""

    @classmethod
    def begin(
        cls, recipe: Recipe, options: TrainOptions, tokenizer: Tokenizer, console: Console
    ) -> Recipe:
        """Put this start into a new recipe, with any defaults that it changes."""
        return recipe

    def check_call(self, settings: CallSettings) -> None:
        """Refuse what no call on such a run can have."""

    def adapt(self, workload: Workload) -> Workload:
        """Say how the model is built, if that is not as a plain language model."""
        return workload

    def check_model(self, model: Any, state: RunState) -> None:
        """Refuse a model that has just been built, if it is not the one that the run began with."""

    def start(self, trainer: Trainer, data: RunData, console: Console) -> None:
        """Make a trainer that has just been built ready for step 1."""
        ranks = trainer.strategy.ranks
        with ranks.independently():
            self._seed_missing_weights()
            step = self.set_weights(trainer, data, console)
        # A run that is still training may save between one rank's look and another's.
        ranks.require_same({"the step of --init": step})

    def _seed_missing_weights(self) -> None:
        """`transformers` draws what a model's files lack, which must be the same on every rank."""
        torch.manual_seed(seed_of("missing weights", self.recipe.seed))

    def set_weights(self, trainer: Trainer, data: RunData, console: Console) -> int | None:
        """Do this rank's part of `start`. Return the step of the run that they are from, if any."""
        return None

    def start_again(self, trainer: Trainer, data: RunData, console: Console) -> bool:
        """Put back the first weights, after training. Return whether that could be done."""
        self.start(trainer, data, SilentConsole())
        return True


class FreshStarter(Starter):
    def set_weights(self, trainer: Trainer, data: RunData, console: Console) -> None:
        model, recipe = trainer.model, self.recipe
        assert isinstance(recipe.start, Fresh)
        trainer.strategy.init_weights(model, recipe.seed)
        if recipe.start.is_tuned:
            counts = torch.from_numpy(data.loader.count_targets(model.config.vocab_size))
            set_initial_weights(model, recipe.seed, counts, edit_in_full)
        if recipe.start.counted_tokens:
            text = torch.from_numpy(data.loader.first_text(recipe.start.counted_tokens))
            set_token_vectors(model, text, recipe.seed, edit_in_full)


class InitStarter(Starter):
    option = "init"

    @classmethod
    def begin(
        cls, recipe: Recipe, options: TrainOptions, tokenizer: Tokenizer, console: Console
    ) -> Recipe:
        return with_lineage(replace(recipe, start=_open_init(options, tokenizer, console)[0]))

    def set_weights(self, trainer: Trainer, data: RunData, console: Console) -> int | None:
        """Overwrite fresh weights with those that --init has."""
        assert self.recipe.start.init
        trainer.strategy.init_weights(trainer.model, self.recipe.seed)
        source = open_to_train(self.recipe.start.init)
        trained, step, missing = source.load(console, keep_dtype=trainer.strategy.shards_weights)
        if missing or not trained.get_output_embeddings():
            console.warn(
                f"{source.described} has no language-model head, so that starts from fresh weights."
            )
        copy_weights(trained, trainer.model, edit_in_full)
        return step


class LoraStarter(Starter):
    """The model is built from --init in every call, since checkpoints hold only the adapters."""

    option = "lora"

    @classmethod
    def check_options(cls, options: TrainOptions, config: Any) -> None:
        require_unchanged_init(options, config, "--lora")
        lora.require_peft()

    @classmethod
    def begin(
        cls, recipe: Recipe, options: TrainOptions, tokenizer: Tokenizer, console: Console
    ) -> Recipe:
        assert options.recipe.lora
        init, new_tokens = _open_init(options, tokenizer, console)
        if new_tokens:
            console.say(
                "The corpus has new tokens, so the embeddings are trained beside the adapters."
            )
        start = Lora(
            init=init.init,
            init_type=init.init_type,
            rank=options.recipe.lora,
            alpha=_LORA_ALPHA,
            trains_embeddings=bool(new_tokens),
        )
        lr = round(recipe.schedule.lr * _LORA_LR_FACTOR, 10)
        return with_lineage(replace(recipe, start=start)).with_options({"lr": lr})

    def check_call(self, settings: CallSettings) -> None:
        settings.require_whole_weights("--lora")

    def adapt(self, workload: Workload) -> Workload:
        return dataclasses.replace(workload, build_model=self._build, has_frozen_matrices=True)

    def _build(self, device: torch.device, frozen_dtype: torch.dtype) -> Any:
        return adapting.adapted_model(self.recipe, load_to_adapt(self.recipe), device, frozen_dtype)

    def check_model(self, model: Any, state: RunState) -> None:
        state.require_same_init(adapting.init_digest(model))

    def start_again(self, trainer: Trainer, data: RunData, console: Console) -> bool:
        with trainer.strategy.ranks.independently():
            untrained = self._build(torch.device("cpu"), torch.float16)
            first = dict(stored_shards(untrained))
            for name, shard in stored_shards(trainer.model):
                shard.local.copy_(first[name].local)
        return True


class TransferStarter(Starter):
    option = "transfer"

    @classmethod
    def choose_config(cls, given: RecipeSettings, size_name: str | None) -> Architecture:
        return transferring.choose_config(given, size_name)

    @classmethod
    def begin(
        cls, recipe: Recipe, options: TrainOptions, tokenizer: Tokenizer, console: Console
    ) -> Recipe:
        return transferring.with_transfer(recipe, options.recipe, tokenizer, console)

    def set_weights(self, trainer: Trainer, data: RunData, console: Console) -> int | None:
        model, recipe, start = trainer.model, self.recipe, self.recipe.start
        assert isinstance(start, Transfer)
        source = transferring.open_source(start.source)
        pieces = Matcher(data.tokenizer, transferring.tokenizer_of(source)).pieces()
        trained, step, _ = transferring.weights_of(source)
        counts = torch.from_numpy(data.loader.count_targets(model.config.vocab_size))
        trainer.strategy.init_weights(model, recipe.seed)
        if start.layers:
            carry_layers(trained, model, pieces, edit_in_full)
            if start.vocabulary == "replaced" or not start.has_head:
                set_output_bias(model, counts, edit_in_full)
        else:
            if is_tuned := recipe.name == "tuned":
                set_initial_weights(model, recipe.seed, counts, edit_in_full)
            carried = carry_vectors(trained, model, pieces, is_tuned, edit_in_full)
            if start.counted_tokens:
                text = torch.from_numpy(data.loader.first_text(start.counted_tokens))
                set_token_vectors(model, text, recipe.seed, edit_in_full, carried)
        console.say("\n".join(transferring.describe(start, pieces, recipe.optimizer.frozen_steps)))
        return step

    def start_again(self, trainer: Trainer, data: RunData, console: Console) -> bool:
        """The run must end even if its source has gone."""
        assert self.recipe.start.source
        try:
            with trainer.strategy.ranks.independently():
                transferring.check_source(self.recipe.start.source)
        except CorpusmillError as error:
            console.warn(
                "the run's first weights had a lower validation loss than any later ones, but "
                f"cannot be made again. {error}"
            )
            return False
        return super().start_again(trainer, data, console)


class BranchStarter(Starter):
    """The model is built as the parent's was. `branching` makes the recipe."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        assert isinstance(recipe.start, Branch)
        self._branch = recipe.start
        self._parent = STARTERS[type(recipe.start.origin)](recipe)

    def check_call(self, settings: CallSettings) -> None:
        self._parent.check_call(settings)

    def adapt(self, workload: Workload) -> Workload:
        return self._parent.adapt(workload)

    def check_model(self, model: Any, state: RunState) -> None:
        self._parent.check_model(model, state)

    def set_weights(self, trainer: Trainer, data: RunData, console: Console) -> None:
        with reading_parent():
            reader = CheckpointReader(Path(self._branch.source))
            restore_state(trainer, reader.require_of_run(self._branch.parent_key))


class NewHeadStarter(Starter):
    """The start of `finetune`, which runs on one rank."""

    def adapt(self, workload: Workload) -> Workload:
        return dataclasses.replace(workload, build_model=self._build)

    def _build(self, device: torch.device, frozen_dtype: torch.dtype) -> Any:
        recipe, config = self.recipe, config_from_dict(self.recipe.model.config)
        assert isinstance(recipe.start, NewHead)
        model = fresh_model(config, recipe.seed, recipe.objective.head)
        family_of(config).prepare_for_task(model)
        model.get_input_embeddings().requires_grad_(not recipe.start.freezes_embeddings)
        move_model(model, device)
        return model.train()

    def load_body(self, model: Any, console: Console) -> None:
        """Take over all the pretrained weights below the head. A pooler may have none to take."""
        start = self.recipe.start
        assert isinstance(start, NewHead)
        self._seed_missing_weights()
        trained, _, _ = open_pretrained(start.init).load(console, "none")
        model.base_model.load_state_dict(trained.base_model.state_dict(), strict=False)
        if start.adds_pooling_layer:
            pool_in_last_layer(model)


# Of those whose option is given, a new run gets the first.
STARTERS: dict[type, type[Starter]] = {
    Lora: LoraStarter,
    Init: InitStarter,
    Transfer: TransferStarter,
    Fresh: FreshStarter,
    Branch: BranchStarter,
    NewHead: NewHeadStarter,
}


def starter_of(recipe: Recipe) -> Starter:
    return STARTERS[type(recipe.start)](recipe)


def asked_starter(options: TrainOptions) -> type[Starter]:
    given = options.given_in(options.recipe)
    return next((kind for kind in STARTERS.values() if given.get(kind.option)), FreshStarter)


def require_unchanged_init(options: TrainOptions, config: Any, what: str) -> None:
    init = options.recipe.init
    if not init or config_of(init, "--init").model_type != config.model_type:
        raise CorpusmillError(
            f"{what} adapts a trained model. Name one with --init, and leave out --model."
        )


@contextmanager
def reading_parent() -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise CorpusmillError(
            f"{error} Name another of the run's checkpoints, as --branch RUN@STEP."
        ) from None


def _open_init(options: TrainOptions, tokenizer: Tokenizer, console: Console) -> tuple[Init, int]:
    """Return the start from --init, and how many of the corpus's tokens are new to it."""
    name = options.recipe.init
    assert name
    source = open_to_train(name)
    start = Init(init=absolute_if_local(name), init_type=source.config.model_type)
    return start, _new_tokens(source, tokenizer, console)


def _new_tokens(init: Pretrained, tokenizer: Tokenizer, console: Console) -> int:
    """Count the tokens that --init lacks. Refuse one that was trained under another vocabulary."""
    try:
        old = vocabulary(msgspec.json.decode(init.tokenizer.json))
    except CorpusmillError:
        size, info = int(init.config.get_text_config().vocab_size), tokenizer.info
        if not info.vocab_size - len(info.added) <= size <= info.vocab_size:
            raise CorpusmillError(
                f"{init.described} has no tokenizer, and its {size:,} tokens cannot be the "
                f"corpus's {info.vocab_size:,} ({info.name}). Copy its tokenizer's files into "
                "its folder, and prepare the corpus with that as --tokenizer."
            ) from None
        console.warn(f"{init.described} has no tokenizer to compare with the corpus's tokenizer.")
        return info.vocab_size - size
    new = vocabulary(msgspec.json.decode(tokenizer.json))
    if any(new.get(token) != id for token, id in old.items()):
        raise CorpusmillError(
            f"{init.described} was trained with another tokenizer than the corpus's "
            f"({tokenizer.info.name}). Prepare the corpus with --tokenizer {init.name}, or carry "
            "the model over to this tokenizer with --transfer in place of --init."
        )
    return len(new) - len(old)
