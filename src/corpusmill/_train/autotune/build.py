"""Building a trainer on this machine: the model on its device, and how it is computed there."""

import gc
import platform
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._device import accelerators, devices
from corpusmill._model import lora
from corpusmill._model.configs import config_from_dict
from corpusmill._model.families import Batch, family_of
from corpusmill._model.forward import DTYPES
from corpusmill._model.kernels import switching
from corpusmill._model.kernels.attention import ATTENTIONS
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.sharded_init import meta_model
from corpusmill._parallel.shards import move_model
from corpusmill._parallel.strategy import Strategy
from corpusmill._run.folder import Execution
from corpusmill._train.autotune.autotuner import (
    Autotuner,
    Choice,
    has_room_for_trials,
    known_kernels,
    tell,
)
from corpusmill._train.autotune.memory import (
    USE_LESS,
    MemoryEstimate,
    choose_micro_batch,
    estimate_memory,
)
from corpusmill._train.autotune.trials import KernelConfig, Verdict
from corpusmill._train.autotune.workload import DeviceOptions, TrialBudget, Workload
from corpusmill._train.micro_batches import MicroBatcher
from corpusmill._train.step import Trainer

_STAND_IN_LAYERS = 3  # That many have both kinds of ModernBERT's layers.


class Built(NamedTuple):
    trainer: Trainer
    memory: int  # It will need so many bytes on each device.
    verdicts: list[Verdict]


def build_trainer(
    workload: Workload,
    strategy: Strategy,
    options: DeviceOptions,
    budget: TrialBudget,
    console: Console,
    saved: Execution | None = None,
) -> Built:
    """All ranks call this. `saved` is how a run was computed so far, and is kept where it fits."""
    return _Builder(workload, strategy, options, budget, saved).build(console)


class _Builder:
    def __init__(
        self,
        workload: Workload,
        strategy: Strategy,
        options: DeviceOptions,
        budget: TrialBudget,
        saved: Execution | None,
    ) -> None:
        self._workload, self._options, self._budget = workload, options, budget
        self._ranks = ranks = strategy.ranks
        local_ranks = ranks.all_gather(platform.node()).count(platform.node())
        with ranks.independently():
            self._device = device = devices.choose_device(options.device, ranks)
            devices.require_working(device)
            devices.check_precision(options.precision, device)
            free = devices.free_memory(device, options.device_memory, local_ranks)
        ranks.require_same(
            {"--device": device.type, "--precision": options.precision}
            | {"--kernels": options.kernels}
        )
        if options.precision == "auto" and device.type == "cuda":
            ranks.require_same({"--precision": devices.half_precision(device)})
        self._free = min(ranks.all_gather(free))
        self._machine = ranks.all_gather(devices.identity_of(device))[0]
        self._saved = saved if saved and self._is_from_here(saved) else None
        if accelerators.needs_static_shapes(device):
            strategy = accelerators.CompilingDevice(ranks, device)
        self._strategy = strategy
        self._autotuner = Autotuner(workload, strategy, device, budget)
        self._frozen_dtype = torch.float32  # Trials need this, to know what is right.

    def _is_from_here(self, saved: Execution) -> bool:
        if saved.machine:
            return saved.machine == self._machine
        # The machine is not known. Only on a CPU is there exactness to lose by choosing anew.
        is_possible = saved.precision != "bf16" or devices.half_precision(self._device)
        return saved.device == self._device.type == "cpu" and bool(is_possible)

    def build(self, console: Console) -> Built:
        workload, device, strategy = self._workload, self._device, self._strategy
        # 1. Choose the precision and the eager kernels.
        strategy.connect(device)
        kept = self._kept_config()
        choice = Choice(kept) if kept else self._choose(console)
        precision = choice.config.precision
        self._speed_up_exchange(choice.config)
        if workload.has_frozen_matrices:
            gc.collect()  # Any layers that have stood in for the model make way for it.

        # 2. Choose the micro-batch, by the memory that the model needs with those.
        if not strategy.needs_static_shapes:
            self._frozen_dtype = DTYPES[precision]
        model = self._model
        lora.store_frozen_as(model, self._frozen_dtype)
        switching.use_kernels(model, choice.without({switching.COMPILED}).config.kernels)
        memory = estimate_memory(model, workload, strategy, precision)
        move_model(model, device)
        memory = max(self._ranks.all_gather(memory, MemoryEstimate))
        rows, checkpoints = self._choose_micro_batch(memory, precision)

        # 3. Try compiling, for that micro-batch.
        is_timed = self._options.kernels == "auto" and choice.tokens_per_second
        if (is_timed and self._budget.may_compile) or switching.COMPILED in choice.config.kernels:
            choice = self._compile(choice, rows, checkpoints, is_new=not kept)
        switching.use_kernels(model, choice.config.kernels)
        tell(choice, console)

        earlier = self._saved if kept else None
        chosen_for = earlier.kernels_chosen_for if earlier else self._budget.steps or 0
        execution = Execution(
            *(device.type, choice.config.precision, rows, checkpoints),
            *(strategy.name, self._ranks.world_size, choice.config.kernels),
            machine=earlier.machine if earlier else self._machine,
            kernels_chosen_for=chosen_for if self._options.kernels == "auto" else 0,
        )
        trainer = Trainer(
            *(model, workload.objective(strategy.needs_static_shapes), workload.optimizer),
            *(strategy, MicroBatcher(model, execution, workload.batch_size, strategy, console)),
            *(workload.seed, workload.earlier_steps),
        )
        return Built(trainer, memory.total(rows, checkpoints), choice.verdicts)

    def _kept_config(self) -> KernelConfig | None:
        """Return the run's own choice, unless the options or a far longer run call for trials."""
        saved, options = self._saved, self._options
        if not saved or options.precision not in ("auto", saved.precision):
            return None
        if options.kernels == "reference":
            return KernelConfig(saved.precision)
        if saved.machine and (self._budget.steps or 0) > 2 * saved.kernels_chosen_for:
            return None
        return KernelConfig(saved.precision, known_kernels(saved.kernels))

    def _choose(self, console: Console) -> Choice:
        autotuner, precision = self._autotuner, self._options.precision
        asked = self._saved.precision if self._saved and precision == "auto" else precision
        tries_kernels = self._options.kernels == "auto"
        has_trials = autotuner.has_trials() and (tries_kernels or asked == "auto")
        model = self._model_for_trials() if has_trials else None
        if has_trials and not model:
            console.say("There is too little memory to try the fast kernels, so none is used.")

        def choose() -> Choice:
            if model:
                with lora.with_trained_looking_adapters(model):
                    choice = autotuner.choose(model, asked, tries_kernels, self._free)
            else:
                choice = autotuner.untried(asked)
            return autotuner.try_optimizer(choice) if tries_kernels else choice

        return self._agree(choose)

    def _compile(self, choice: Choice, rows: int, checkpoints: bool, is_new: bool) -> Choice:
        autotuner = self._autotuner
        model = self._few_layers() if self._strategy.shards_weights else self._model
        if not model:
            return choice.without({switching.COMPILED})
        if checkpoints:
            self._strategy.enable_activation_checkpointing(model)

        def compile() -> Choice:
            with lora.with_trained_looking_adapters(model):
                tried = autotuner.try_compiling(model, choice, rows) if is_new else choice
                return autotuner.confirm_compiling(model, tried, rows)

        return self._agree(compile)

    def _agree(self, choose: Callable[[], Choice]) -> Choice:
        """Every rank takes the choice of rank 0, without what any other has found faulty."""
        # One rank on each machine is timed alone, and the others then find its verdicts.
        choices = self._ranks.all_gather(self._ranks.local_rank0_first(choose), Choice)
        faulty = {v.name: v for choice in choices for v in choice.verdicts if v.is_faulty}
        agreed = choices[0].without(set(faulty))
        agreed.verdicts = list(({v.name: v for v in agreed.verdicts} | faulty).values())
        return agreed

    def _speed_up_exchange(self, config: KernelConfig) -> None:
        if self._device.type != "cuda" or self._options.kernels == "reference":
            return
        family = family_of(config_from_dict(self._workload.config))
        needs_fp32 = family.stock_attention_is_fp32 and not ATTENTIONS.keys() & config.kernels
        is_half = config.precision != "fp32" and not needs_fp32
        self._strategy.use_fast_exchange(DTYPES[config.precision] if is_half else None)

    def _choose_micro_batch(self, memory: MemoryEstimate, precision: str) -> tuple[int, bool]:
        workload, strategy, saved, free = self._workload, self._strategy, self._saved, self._free
        can_checkpoint = bool(self._model.supports_gradient_checkpointing)
        max_rows = strategy.max_local_rows(workload.batch_size)
        if self._options.micro_batch_size:
            rows = min(self._options.micro_batch_size, max_rows)
            return rows, can_checkpoint and memory.total(rows, checkpoints=False) > free
        if saved and not saved.has_shrunk:
            here = precision, strategy.name, self._ranks.world_size
            fits = memory.total(saved.micro_batch_size, saved.recompute) <= free
            if fits and here == (saved.precision, saved.parallel, saved.ranks):
                return saved.micro_batch_size, saved.recompute
        return choose_micro_batch(
            memory,
            free,
            max_rows,
            workload.mean_length,
            self._device,
            can_checkpoint,
            workload.compares_rows,
        )

    @cached_property
    def _model(self) -> Any:
        """Build the model where its memory can be measured, which for XLA and Gaudi is the CPU.

        They would spend a graph on the measurement, and cannot tell a tensor's size.
        """
        workload, strategy = self._workload, self._strategy
        device = torch.device("cpu") if strategy.needs_static_shapes else self._device
        if build := workload.build_model:
            model = self._fitting(lambda: build(device, self._frozen_dtype))
        else:
            config = config_from_dict(workload.config)
            model = self._fitting(lambda: strategy.build_model(config, workload.seed, device))
        if strategy.needs_static_shapes:
            model.set_attn_implementation("eager")  # XLA's autocast does not reach the fused kind.
        return model

    def _model_for_trials(self) -> Any:
        """Return the model itself, or a few of its layers, or None if there is no room for either.

        In a sharded model, one rank's fault would hang the rest. A frozen one may fit in half
        precision, but not in the fp32 that the trials need.
        """
        if self._strategy.shards_weights:
            return self._few_layers()
        if not self._workload.has_frozen_matrices:
            return self._model if has_room_for_trials(self._model, self._free) else None
        shapes = meta_model(config_from_dict(self._workload.config))
        return self._model if has_room_for_trials(shapes, self._free) else self._few_layers()

    def _few_layers(self) -> Any:
        """Build them whole on this device, with fresh weights, if there is room for trials."""
        values = dict(self._workload.config)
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


def time_a_step(trainer: Trainer, batch: Batch, at_least: float) -> float:
    """Return a step's seconds, from real steps on at most two micro-batches of this rank's rows.

    The other micro-batches add only forward and backward passes, so those are also timed alone.
    They are taken for `at_least` so many seconds, at a learning rate of 0. This spoils the trainer.
    """
    strategy = trainer.strategy
    all_rows = trainer.micro_batcher.max_rows
    rows = min(all_rows, 2 * trainer.micro_batcher.execution.micro_batch_size)
    sample = {name: tensor[:rows] for name, tensor in batch.items()}
    trainer.step(sample, 1, 0.0)  # The first step also allocates memory, and is not timed.
    pass_seconds = step_seconds = 0.0
    repeats = 0
    while strategy.ranks.any(step_seconds < at_least):
        began = time.monotonic()
        # Reading the loss waits for the device.
        means = trainer.micro_batcher.retry_if_out_of_memory(
            lambda: trainer.accumulate_gradients(sample, 1)
        )
        strategy.sum_on_device(means["loss"]).item()
        between = time.monotonic()
        trainer.step(sample, 1, 0.0)
        pass_seconds += between - began
        step_seconds += time.monotonic() - between
        repeats += 1
    return (step_seconds + pass_seconds * (all_rows / rows - 1)) / repeats
