"""Check, then choose: which precision and which fast kernels a run uses on this machine.

The kernels are tried one by one in the likelier precision, each on top of those that have won so
far. The other precision is then tried with the same kernels. Compiling comes last, since it is for
one size of micro-batch, and that depends on the memory that the other kernels need.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from corpusmill._base.console import Console
from corpusmill._device import accelerators, devices
from corpusmill._model.configs import config_from_dict, depth_and_width
from corpusmill._model.families import Batch, BigBird, Longformer, family_of
from corpusmill._model.kernels.switching import (
    ATTENTIONS,
    BF16_MUON,
    BLOCKWISE,
    COMPILED,
    EFFICIENT,
    FLASH,
    FUSED_LOSS,
    PIECEWISE,
    TF32,
)
from corpusmill._model.llama_like import logit_cap
from corpusmill._train.autotune.trial_rows import trial_rows
from corpusmill._train.autotune.trials import OUT_OF_MEMORY, Bench, Setting, Verdict, try_bf16_muon
from corpusmill._train.objectives import MaskedTokens, NextToken, objective_of
from corpusmill._train.spec import TrainerSpec

KERNELS = (*ATTENTIONS, FUSED_LOSS, TF32, BF16_MUON, COMPILED)

_GPU_TOKENS = 16384  # A trial's pass has about so many tokens.
_CPU_OPERATIONS, _CPU_TOKENS = 1e10, (512, 2048)  # On a CPU it has these operations, within limits.
_CPU_LENGTH, _GPU_LENGTH = 1024, 2048  # Its rows are no longer, or the plain pass might not fit.
_BYTES_PER_ACTIVATION = 250  # The plain pass keeps up to this for each token, layer and channel.
_LEAST_STEP_OPERATIONS = 4e9  # A smaller step on a CPU is mostly Python, and quickest in fp32.
# The trials take about a dozen passes. A run must have so many to repay that with a gain of a half,
# or with the tenth that some kernels give on a CPU and that takes more passes to tell from noise.
_PASSES_FOR_LARGE_GAIN, _PASSES_FOR_SMALL_GAIN = 20, 2000
_SECONDS_FOR_COMPILING = 600  # It takes a minute or two, and should save a fifth.
_ATTENTION_DROPOUT = ("attn_pdrop", "attention_dropout", "attention_probs_dropout_prob")
_TOO_SHORT = "the run is too short to repay it"


@dataclass
class Choice:
    """A setting, and the verdicts that have led to it."""

    setting: Setting
    verdicts: list[Verdict] = field(default_factory=list)
    tokens_per_second: float = 0  # It is 0 if nothing was timed.

    def without(self, faulty: set[str]) -> "Choice":
        """Leave out what has proved wrong on another rank's device."""
        kernels = tuple(name for name in self.setting.kernels if name not in faulty)
        setting = Setting(self.setting.precision, kernels)
        if setting.precision in faulty:
            setting = Setting("fp32")
        return Choice(setting, self.verdicts, self.tokens_per_second)


class Chooser:
    """Tries what suits one model on one device, as far as the run is long enough to repay it."""

    def __init__(
        self, spec: TrainerSpec, device: torch.device, steps: int, remembers: bool = True
    ) -> None:
        """`steps` are still to be taken."""
        self._spec, self._recipe, self._device = spec, spec.recipe, device
        self._config = config_from_dict(spec.recipe.config)
        self._family = family_of(self._config)
        self._remembers = remembers
        self._is_cpu = device.type == "cpu"
        task, step_rows = spec.recipe.task, spec.strategy.max_local_rows(spec.recipe.batch_size)
        self._row_tokens = max(4, spec.recipe.mean_length)
        self._step_tokens = step_rows * self._row_tokens
        self._run_tokens = steps * self._step_tokens

        longest = _CPU_LENGTH if self._is_cpu else _GPU_LENGTH
        if isinstance(self._family, BigBird):
            # On a shorter row it would turn to full attention for good.
            longest = max(longest, self._family.dense_up_to(self._config) + self._config.block_size)
        self._length = min(self._row_tokens, longest, max(4, spec.recipe.seq_len))
        layers, width = depth_and_width(self._config)
        vocabulary = 0 if task else self._config.get_text_config().vocab_size
        token_operations = 6 * width * (12 * layers * width + vocabulary)
        step_operations = self._step_tokens * token_operations
        self._is_toy = self._is_cpu and step_operations < _LEAST_STEP_OPERATIONS
        cpu_tokens = int(np.clip(_CPU_OPERATIONS / token_operations, *_CPU_TOKENS))
        tokens = cpu_tokens if self._is_cpu else _GPU_TOKENS
        self._rows = max(1, min(step_rows, tokens // self._length))

    @property
    def _is_sparse(self) -> bool:
        is_sparse_bigbird = getattr(self._config, "attention_type", "") == "block_sparse"
        return isinstance(self._family, Longformer) or (
            isinstance(self._family, BigBird) and is_sparse_bigbird
        )

    @property
    def _is_loss_heavy(self) -> bool:
        layers, width = depth_and_width(self._config)
        share = self._recipe.mask_probability if self._family.is_masked else 1
        return bool(share * self._config.vocab_size > 12 * layers * width)

    def _repays(self, passes: int) -> bool:
        return self._run_tokens >= passes * self._rows * self._length

    def has_trials(self) -> bool:
        """Tell whether `choose` is worth calling. If not, `untried` gives the choice."""
        if accelerators.needs_static_shapes(self._device):  # Those have compilers of their own.
            return False
        # The plain attention's memory grows with the square of the length.
        needs_kernel = self._is_sparse and self._row_tokens > _GPU_LENGTH
        return needs_kernel or (self._repays(_PASSES_FOR_LARGE_GAIN) and not self._is_toy)

    def untried(self, precision: str) -> Choice:
        if precision == "auto":
            is_toy = self._is_toy and not accelerators.needs_static_shapes(self._device)
            precision = "fp32" if is_toy else devices.likely_precision(self._device)
        return Choice(Setting(precision))

    def choose(self, model: Any, precision: str, tries_kernels: bool, free: int) -> Choice:
        """Try precisions and eager kernels. `precision` may be "auto", and `free` is in bytes."""
        layers, width = depth_and_width(model.config)
        room = free - _bytes_for_weights(model)
        fitting = room // (_BYTES_PER_ACTIVATION * layers * width * self._length)
        recomputes = fitting < 1 and model.supports_gradient_checkpointing
        bench = self._bench(model, max(1, min(self._rows, fitting)), self._length, Setting("fp32"))
        if recomputes:
            accelerators.enable_recomputation(model, self._device)
        try:
            return self._choose_on(bench, precision, tries_kernels)
        finally:
            bench.close()
            if recomputes:
                accelerators.disable_recomputation(model)

    def _choose_on(self, bench: Bench, precision: str, tries_kernels: bool) -> Choice:
        choice, half = self.untried(precision), devices.half_precision(self._device)
        if precision == "auto" and half:
            verdict = bench.check_precision(half)
            if verdict.is_faulty:
                choice, half = Choice(Setting("fp32"), [verdict]), None

        for name in (*ATTENTIONS, FUSED_LOSS, TF32) if tries_kernels else ():
            if reason := self._why_not(name, choice.setting.precision):
                choice.verdicts.append(Verdict(name, "not tried", reason))
                continue
            # A further attention kernel takes the place of the one that has won so far.
            others = [k for k in choice.setting.kernels if not {k, name} <= ATTENTIONS.keys()]
            new = Setting(choice.setting.precision, (*others, name))
            self._try(bench, choice, name, new, len(others) == len(choice.setting.kernels))

        if precision == "auto" and half:
            other = half if choice.setting.precision == "fp32" else "fp32"
            kernels = (*choice.setting.kernels, TF32) if tries_kernels else ()
            suited = dict.fromkeys(name for name in kernels if not self._why_not(name, other))
            self._try(bench, choice, other, Setting(other, tuple(suited)), False)
        return choice

    def try_optimizer(self, choice: Choice) -> Choice:
        """Add Muon in bf16 to a choice, where it suits. Its trial repays even the shortest run."""
        suits = choice.setting.precision == "bf16" and self._recipe.optimizer == "muon"
        if self._is_cpu and suits and not self._is_toy:
            choice.verdicts.append(try_bf16_muon())
            if choice.verdicts[-1].outcome == "quicker":
                choice.setting = choice.setting.plus(BF16_MUON)
        return choice

    def _try(self, bench: Bench, choice: Choice, name: str, new: Setting, expected: bool) -> None:
        verdict = bench.try_setting(name, new, choice.setting, expected)
        choice.verdicts.append(verdict)
        if verdict.outcome == "failed":  # Some faults spoil the GPU for the rest of the process.
            devices.require_unspoilt(self._device, name)
        if verdict.outcome == "quicker":
            choice.setting = new
        if verdict.seconds:
            choice.tokens_per_second = bench.tokens / verdict.seconds

    def try_compiling(self, model: Any, choice: Choice, rows: int, seconds: float) -> Choice:
        """Add compiling to a choice, for micro-batches of these rows. `seconds` limits the run."""
        speed, setting = choice.tokens_per_second, choice.setting
        left = min(self._run_tokens / speed, seconds)
        reason = self._why_not(COMPILED, setting.precision)
        if not reason and left < _SECONDS_FOR_COMPILING:
            reason = _TOO_SHORT
        result = Choice(setting, list(choice.verdicts), speed)
        if reason:
            result.verdicts.append(Verdict(COMPILED, "not tried", reason))
            return result
        bench = self._bench(model, rows, self._recipe.seq_len, setting)
        try:
            self._try(bench, result, COMPILED, setting.plus(COMPILED), True)
        finally:
            bench.close()
        return result

    def confirm_compiling(self, model: Any, choice: Choice, rows: int) -> Choice:
        """A verdict or a run may remember that compiling works, and the compiler be gone since."""
        if COMPILED not in choice.setting.kernels:
            return choice
        bench = self._bench(model, rows, self._recipe.seq_len, choice.setting)
        verdict = bench.rehearse(COMPILED, choice.setting)
        bench.close()
        if verdict is None:
            return choice
        others = [earlier for earlier in choice.verdicts if earlier.name != COMPILED]
        return Choice(choice.without({COMPILED}).setting, [*others, verdict])

    def _bench(self, model: Any, rows: int, length: int, truth: Setting) -> Bench:
        recipe = self._recipe
        if recipe.task:
            objective = objective_of(recipe)
            ids = trial_rows(self._config, rows, length, 0)["input_ids"]
            labels = torch.zeros_like(ids if recipe.objective == "tag" else ids[:, 0])
            batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
        else:  # Another objective may want other rows, but it computes the same model.
            objective = (MaskedTokens if self._family.is_masked else NextToken)(recipe)
            made_up = trial_rows(self._config, rows, length, objective.target_share())
            batch = next(objective.make_inputs(made_up))
        count = objective.count(batch)

        def mean_loss(inputs: Batch) -> torch.Tensor:
            return objective.loss(model, inputs)["loss"] / count

        return Bench(model, mean_loss, batch, truth, self._remembers)

    def _why_not(self, name: str, precision: str) -> str:
        """Say why a kernel cannot help this run, or return nothing if it may."""
        family, config, device = self._family, self._config, self._device
        is_half, is_cuda = precision != "fp32", device.type == "cuda"
        if name == TF32:
            return _first(
                (not devices.is_sm80_or_later(device), "it needs a GPU of sm80 or later"),
                (is_half, "it is for fp32"),
            )
        if self._recipe.task or not family.has_known_layers:
            return f"it does not know this {'head' if self._recipe.task else 'architecture'}"
        if self._recipe.preference and name in (FUSED_LOSS, COMPILED):
            return "it does not know preference pairs"
        is_split = self._spec.strategy.name == "tensor"
        is_small_gain = self._is_cpu and not self._repays(_PASSES_FOR_SMALL_GAIN)
        if name == FUSED_LOSS:
            return _first(
                (is_split, "the vocabulary is split over the ranks"),
                (bool(logit_cap(config)), "this model caps its logits"),
                (self._is_cpu and not is_half, "it gains nothing in fp32 on a CPU"),
                (self._is_cpu and not self._is_loss_heavy, "the loss is too little of a step"),
                (is_small_gain, _TOO_SHORT),
            )
        if name == COMPILED:
            return _first(
                (not is_cuda, "it is for CUDA"),
                (is_split, "the layers are split over the ranks"),
            )

        if getattr(config, "attn_logit_softcapping", None):
            return "this model caps its attention scores"
        if name == BLOCKWISE:
            return _first((not self._is_sparse, "it is for Longformer and a sparse BigBird"))
        if isinstance(family, BigBird) or (self._is_sparse and name != FLASH):
            return "it does not suit this sparse attention"
        if name == FLASH:
            return _first(
                (not devices.is_sm80_or_later(device), "it needs a GPU of sm80 or later"),
                (not is_half, "it needs half precision"),
            )
        if name == EFFICIENT:
            # A trial runs without dropout, so this kernel's would go unchecked.
            has_dropout = any(getattr(config, key, 0) for key in _ATTENTION_DROPOUT)
            return _first((not is_cuda, "it is for CUDA"), (has_dropout, "it takes no dropout"))
        assert name == PIECEWISE
        return _first(
            (not self._is_cpu, "it is for a CPU"),
            (self._length < (128 if is_half else 512), "it gains nothing on rows this short"),
            (is_small_gain, _TOO_SHORT),
        )


def _bytes_for_weights(model: Any) -> int:
    """A trial holds the weights, two gradients of them, and a copy in half precision."""
    return int(3.5 * sum(p.nbytes for p in model.parameters()))


def has_room_for_trials(model: Any, free: int) -> bool:
    return _bytes_for_weights(model) < free


def _first(*reasons: tuple[bool, str]) -> str:
    return next((reason for applies, reason in reasons if applies), "")


def tell(choice: Choice, console: Console) -> None:
    """Say what was tried and is not used. The run's first message names what is."""
    for verdict in choice.verdicts:
        if verdict.is_faulty:
            how = "is wrong" if verdict.outcome == "wrong" else "failed"
            console.warn(
                f"{verdict.name} {how} on this machine ({verdict.reason}), so the run goes on "
                "without it. `corpusmill doctor` prints a report."
            )
        elif verdict.reason == OUT_OF_MEMORY:
            console.say(f"There was too little memory to try {verdict.name}.")
    slower = [
        f"{v.name} ({v.speedup:.2f} times)" for v in choice.verdicts if v.outcome == "no quicker"
    ]
    if slower:
        console.say(f"Tried, and no quicker here: {', '.join(slower)}.")
