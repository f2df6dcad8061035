"""Building a trainer on this machine: the model on its device, and how it is computed there."""

import math
import platform
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._device import accelerators, devices
from corpusmill._model import lora
from corpusmill._model.building import fresh_model
from corpusmill._model.configs import config_from_dict
from corpusmill._model.families import BigBird, family_of
from corpusmill._model.kernels import switching
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.sharded_init import meta_model
from corpusmill._parallel.shards import move_model
from corpusmill._parallel.strategies import Strategy
from corpusmill._run import adapting
from corpusmill._run.folder import Execution
from corpusmill._run.recipe import Recipe
from corpusmill._run.settings import CallSettings
from corpusmill._train.autotune.kernel_choice import (
    KERNELS,
    Choice,
    Chooser,
    has_room_for_trials,
    tell,
)
from corpusmill._train.autotune.memory import (
    USE_LESS,
    MemoryEstimate,
    choose_micro_batch,
    estimate_memory,
)
from corpusmill._train.autotune.trials import Setting, Verdict
from corpusmill._train.micro_batches import MicroBatcher
from corpusmill._train.objectives import objective_of
from corpusmill._train.spec import TrainerSpec
from corpusmill._train.step import Trainer

_STAND_IN_LAYERS = 3  # That many have both kinds of ModernBERT's layers.


class Built(NamedTuple):
    trainer: Trainer
    memory: int  # It will need so many bytes on each device.
    verdicts: list[Verdict]


def build_trainer(
    spec: TrainerSpec,
    saved: Execution | None,
    settings: CallSettings,
    console: Console,
    steps_done: int = 0,
    remembers: bool = True,
) -> Built:
    """All ranks call this. `saved` is how the run was computed so far, and is kept where it fits.

    Without `remembers`, kernels are tried even if the cache has their verdicts.
    """
    return _Builder(spec, saved, settings, console, steps_done, remembers).build()


class _Builder:
    def __init__(
        self,
        spec: TrainerSpec,
        saved: Execution | None,
        settings: CallSettings,
        console: Console,
        steps_done: int,
        remembers: bool,
    ) -> None:
        self._spec, self._settings, self._console = spec, settings, console
        self._ranks = ranks = spec.strategy.ranks
        local_ranks = ranks.all_gather(platform.node()).count(platform.node())
        with ranks.independently():
            self._device = device = devices.choose_device(settings.device, ranks)
            devices.require_working(device)
            devices.check_precision(settings.precision, device)
            free = devices.free_memory(device, settings.device_memory, local_ranks)
        ranks.require_same(
            {"--device": device.type, "--precision": settings.precision}
            | {"--kernels": settings.kernels}
        )
        if settings.precision == "auto" and device.type == "cuda":
            ranks.require_same({"--precision": devices.half_precision(device)})
        self._free = min(ranks.all_gather(free))
        self._machine = ranks.all_gather(devices.identity_of(device))[0]
        self._saved = saved if saved and self._is_from_here(saved) else None
        self._chooser = Chooser(spec, device, spec.steps - steps_done, remembers)
        self._frozen_dtype = torch.float32  # Trials need this, to know what is right.

    def _is_from_here(self, saved: Execution) -> bool:
        if saved.machine:
            return saved.machine == self._machine
        # The run is from before machines were noted. Only on a CPU is there exactness to lose.
        is_possible = saved.precision != "bf16" or devices.half_precision(self._device)
        return saved.device == self._device.type == "cpu" and bool(is_possible)

    def build(self) -> Built:
        spec, device, ranks, strategy = self._spec, self._device, self._ranks, self._spec.strategy
        strategy.connect(device)
        kept = self._kept_setting()
        choice = Choice(kept) if kept else self._choose()
        self._speed_up_exchange(choice.setting)

        if not self._is_static:
            self._frozen_dtype = devices.DTYPES[choice.setting.precision]
        model, objective = self._model, objective_of(spec.recipe, self._is_static)
        lora.store_frozen_as(model, self._frozen_dtype)
        eager = tuple(name for name in choice.setting.kernels if name != switching.COMPILED)
        switching.use_kernels(model, eager)
        memory = estimate_memory(model, objective, spec, choice.setting.precision)
        move_model(model, device)
        memory = max(ranks.all_gather(memory, MemoryEstimate))
        rows, recompute = self._choose_micro_batch(memory, choice.setting.precision)

        is_timed = self._settings.kernels == "auto" and choice.tokens_per_second
        if is_timed or switching.COMPILED in choice.setting.kernels:
            choice = self._compile(choice, rows, recompute, is_new=not kept)
        switching.use_kernels(model, choice.setting.kernels)
        tell(choice, self._console)
        chosen_for = self._saved.kernels_chosen_for if kept and self._saved else spec.steps
        execution = Execution(
            *(device.type, choice.setting.precision, rows, recompute),
            *(strategy.name, ranks.world_size, choice.setting.kernels),
            machine=self._saved.machine if kept and self._saved else self._machine,
            kernels_chosen_for=chosen_for if self._settings.kernels == "auto" else 0,
        )
        batcher = MicroBatcher(model, execution, spec.recipe.batch_size, strategy, self._console)
        trainer = Trainer(model, objective, spec.recipe, spec.steps, strategy, batcher)
        return Built(trainer, memory.total(rows, recompute), choice.verdicts)

    @property
    def _is_static(self) -> bool:
        return accelerators.needs_static_shapes(self._device)

    def _kept_setting(self) -> Setting | None:
        """Return the run's own setting, unless the options or a far longer run call for trials."""
        saved, settings = self._saved, self._settings
        if not saved or settings.precision not in ("auto", saved.precision):
            return None
        if settings.kernels == "reference":
            return Setting(saved.precision)
        if saved.machine and self._spec.steps > 2 * saved.kernels_chosen_for:
            return None
        return Setting(saved.precision, tuple(name for name in saved.kernels if name in KERNELS))

    def _choose(self) -> Choice:
        chooser, precision = self._chooser, self._settings.precision
        asked = self._saved.precision if self._saved and precision == "auto" else precision
        tries_kernels = self._settings.kernels == "auto"
        has_trials = chooser.has_trials() and (tries_kernels or asked == "auto")
        if has_trials and self._spec.recipe.lora:  # In fp32 the model itself may not fit.
            shapes = meta_model(config_from_dict(self._spec.recipe.config))
            has_trials = has_room_for_trials(shapes, self._free)
        model = self._tried_model if has_trials else None

        def choose() -> Choice:
            if model and has_room_for_trials(model, self._free):
                with lora.with_trained_looking_adapters(model):
                    choice = chooser.choose(model, asked, tries_kernels, self._free)
            else:
                choice = chooser.untried(asked)
            return chooser.try_optimizer(choice) if tries_kernels else choice

        return self._agree(choose)

    def _compile(self, choice: Choice, rows: int, recompute: bool, is_new: bool) -> Choice:
        chooser, model, settings = self._chooser, self._tried_model, self._settings
        if not model:
            return choice.without({switching.COMPILED})
        if recompute:
            accelerators.enable_recomputation(model, self._device)
        seconds = min(settings.time_limit or math.inf, settings.budget or math.inf)

        def compile() -> Choice:
            with lora.with_trained_looking_adapters(model):
                tried = chooser.try_compiling(model, choice, rows, seconds) if is_new else choice
                return chooser.confirm_compiling(model, tried, rows)

        return self._agree(compile)

    def _agree(self, choose: Callable[[], Choice]) -> Choice:
        """Every rank takes the choice of rank 0, without what any other has found faulty."""
        # One rank on each machine is timed alone, and the others then find its verdicts.
        choices = self._ranks.all_gather(self._ranks.local_rank0_first(choose), Choice)
        faulty = {v.name: v for choice in choices for v in choice.verdicts if v.is_faulty}
        agreed = choices[0].without(set(faulty))
        agreed.verdicts = list(({v.name: v for v in agreed.verdicts} | faulty).values())
        return agreed

    def _speed_up_exchange(self, setting: Setting) -> None:
        if self._device.type != "cuda" or self._settings.kernels == "reference":
            return
        family = family_of(config_from_dict(self._spec.recipe.config))
        # The stock BigBird attends in fp32 whatever the precision.
        needs_fp32 = isinstance(family, BigBird) and switching.BLOCKWISE not in setting.kernels
        is_half = setting.precision != "fp32" and not needs_fp32
        self._spec.strategy.use_fast_exchange(
            devices.DTYPES[setting.precision] if is_half else None
        )

    def _choose_micro_batch(self, memory: MemoryEstimate, precision: str) -> tuple[int, bool]:
        recipe, strategy, saved, free = (
            self._spec.recipe,
            self._spec.strategy,
            self._saved,
            self._free,
        )
        can_recompute = bool(self._model.supports_gradient_checkpointing)
        max_rows = strategy.max_local_rows(recipe.batch_size)
        if self._settings.micro_batch_size:
            rows = min(self._settings.micro_batch_size, max_rows)
            return rows, can_recompute and memory.total(rows, recompute=False) > free
        if saved and not saved.has_shrunk:
            here = precision, strategy.name, self._ranks.world_size
            fits = memory.total(saved.micro_batch_size, saved.recompute) <= free
            if fits and here == (saved.precision, saved.parallel, saved.ranks):
                return saved.micro_batch_size, saved.recompute
        length = recipe.mean_length
        return choose_micro_batch(memory, free, max_rows, length, self._device, can_recompute)

    @cached_property
    def _model(self) -> Any:
        """Build the model where its memory can be measured, which for XLA and Gaudi is the CPU.

        They would spend a graph on the measurement, and cannot tell a tensor's size.
        """
        recipe, strategy = self._spec.recipe, self._spec.strategy
        config = config_from_dict(recipe.config)
        device = torch.device("cpu") if self._is_static else self._device
        if recipe.task:
            return self._fitting(lambda: _build_task_model(config, recipe, device))
        if recipe.lora:
            dtype = self._frozen_dtype
            model = self._fitting(lambda: adapting.adapted_model(recipe, device, dtype))
        else:
            model = self._fitting(lambda: strategy.build_model(config, recipe.seed, device))
        if self._is_static:
            model.set_attn_implementation("eager")  # XLA's autocast does not reach the fused kind.
        return model

    @cached_property
    def _tried_model(self) -> Any:
        """Return the model for the trials, or None if there is no room for them.

        A few whole layers stand in for a sharded model, where one rank's fault would hang the rest.
        """
        if not self._spec.strategy.shards_weights:
            return self._model
        values = dict(self._spec.recipe.config)
        for name in ("num_hidden_layers", "n_layer"):
            if name in values:
                values[name] = min(values[name], _STAND_IN_LAYERS)
        for name in ("layer_types", "attention_window", "no_rope_layers"):
            if isinstance(values.get(name), list):
                values[name] = values[name][:_STAND_IN_LAYERS]
        config, alone = config_from_dict(values), Strategy(Ranks())
        if not has_room_for_trials(meta_model(config), self._free):
            return None
        return self._fitting(lambda: alone.build_model(config, 0, self._device))

    def _fitting(self, build: Callable[[], Any]) -> Any:
        with self._ranks.independently():
            try:
                return build()
            except RuntimeError as error:
                if not devices.is_out_of_memory(error):
                    raise
                message = f"The model does not fit on {self._device}. {USE_LESS}"
                raise CorpusmillError(message) from None


def _build_task_model(config: Any, recipe: Recipe, device: torch.device) -> Any:
    assert recipe.task
    model = fresh_model(config, recipe.seed, recipe.head)
    family_of(config).prepare_for_task(model)
    model.get_input_embeddings().requires_grad_(not recipe.task.freezes_embeddings)
    move_model(model, device)
    return model.train()
