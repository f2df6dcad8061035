"""Check, then choose: which precision and which fast kernels a run uses on this machine.

The kernels are tried one by one in the likelier precision, each on top of those that have won so
far. The other precision is then tried with the same kernels. Compiling comes last, since it is for
one size of micro-batch, and that depends on the memory that the other kernels need.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corpusmill._base.console import Console
from corpusmill._device import devices
from corpusmill._model.configs import config_from_dict, depth_and_width
from corpusmill._model.families import Batch, family_of
from corpusmill._model.forward import cross_entropy_sum
from corpusmill._model.kernels.attention import ATTENTIONS, BLOCKWISE, EFFICIENT, FLASH, PIECEWISE
from corpusmill._model.kernels.switching import BF16_MUON, COMPILED, FUSED_LOSS, TARGETS_ONLY, TF32
from corpusmill._parallel.strategy import Strategy
from corpusmill._parallel.tensor_parallel import TensorParallel
from corpusmill._rows.masking import IGNORED
from corpusmill._train.autotune.trials import (
    OUT_OF_MEMORY,
    Benchmark,
    KernelConfig,
    Verdict,
    trial_rows,
    try_bf16_muon,
)
from corpusmill._train.autotune.workload import TrialBudget, Workload
from corpusmill._train.optimizers import MuonWithAdamW

_GPU_TOKENS = 16384  # A trial's pass has about so many tokens.
_CPU_OPERATIONS, _CPU_TOKENS = 1e10, (512, 2048)  # On a CPU it has these operations, within limits.
_CPU_LENGTH, _GPU_LENGTH = 1024, 2048  # Its rows are no longer, or the plain pass might not fit.
_BYTES_PER_ACTIVATION = 250  # The plain pass keeps up to this for each token, layer and channel.
_LEAST_STEP_OPERATIONS = 4e9  # A smaller step on a CPU is mostly Python, and quickest in fp32.
# The trials take about a dozen passes. A run must have so many to repay that with a gain of a half,
# or with the tenth that some kernels give on a CPU and that takes more passes to tell from noise.
_PASSES_FOR_LARGE_GAIN, _PASSES_FOR_SMALL_GAIN = 20, 200
_SECONDS_FOR_COMPILING = 600  # It takes a minute or two, and should save a fifth.
_ATTENTION_DROPOUT = ("attn_pdrop", "attention_dropout", "attention_probs_dropout_prob")
_TOO_SHORT = "the run is too short to repay it"

_MeanLoss = Callable[[Batch], Tensor]


@dataclass
class Choice:
    """A kernel config, and the verdicts that have led to it."""

    config: KernelConfig
    verdicts: list[Verdict] = field(default_factory=list)
    tokens_per_second: float = 0  # It is 0 if nothing was timed.

    def without(self, faulty: set[str]) -> "Choice":
        """Leave out what has proved wrong on another rank's device."""
        kernels = tuple(name for name in self.config.kernels if name not in faulty)
        config = KernelConfig(self.config.precision, kernels)
        if config.precision in faulty:
            config = KernelConfig("fp32")
        return Choice(config, self.verdicts, self.tokens_per_second)


class Autotuner:
    """Tries what suits one model on one device, as far as the run is long enough to repay it."""

    def __init__(
        self, workload: Workload, strategy: Strategy, device: torch.device, budget: TrialBudget
    ) -> None:
        self._workload, self._strategy, self._device = workload, strategy, device
        self._budget = budget
        self._model_config = config = config_from_dict(workload.config)
        self._family = family_of(config)
        self._attentions = self._family.attention_kernels(config)
        self._is_cpu = device.type == "cpu"
        step_rows = strategy.max_local_rows(workload.batch_size)
        self._row_tokens = max(4, workload.mean_length)
        step_tokens = step_rows * self._row_tokens
        self._run_tokens = budget.steps_left * step_tokens

        longest = _CPU_LENGTH if self._is_cpu else _GPU_LENGTH
        longest = max(longest, self._family.shortest_row(config))
        self._length = min(self._row_tokens, longest, max(4, workload.seq_len))
        layers, width = depth_and_width(config)
        vocabulary = 0 if workload.target_share is None else config.get_text_config().vocab_size
        token_operations = 6 * width * (12 * layers * width + vocabulary)
        step_operations = step_tokens * token_operations
        self._is_toy = self._is_cpu and step_operations < _LEAST_STEP_OPERATIONS
        cpu_tokens = int(np.clip(_CPU_OPERATIONS / token_operations, *_CPU_TOKENS))
        tokens = cpu_tokens if self._is_cpu else _GPU_TOKENS
        self._rows = max(1, min(step_rows, tokens // self._length))

    @property
    def _is_loss_heavy(self) -> bool:
        layers, width = depth_and_width(self._model_config)
        share = self._workload.target_share or 0
        return bool(share * self._model_config.vocab_size > 12 * layers * width)

    def _repays(self, passes: int) -> bool:
        return self._run_tokens >= passes * self._rows * self._length

    def has_trials(self) -> bool:
        """Tell whether `choose` is worth calling. If not, `untried` gives the choice."""
        if self._strategy.needs_static_shapes:  # Those have compilers of their own.
            return False
        # The plain attention's memory grows with the square of the length.
        needs_kernel = BLOCKWISE in self._attentions and self._row_tokens > _GPU_LENGTH
        return needs_kernel or (self._repays(_PASSES_FOR_LARGE_GAIN) and not self._is_toy)

    def untried(self, precision: str) -> Choice:
        if precision == "auto":
            is_toy = self._is_toy and not self._strategy.needs_static_shapes
            precision = "fp32" if is_toy else devices.likely_precision(self._device)
        return Choice(KernelConfig(precision))

    def choose(self, model: Any, precision: str, tries_kernels: bool, free: int) -> Choice:
        """Try precisions and eager kernels. `precision` may be "auto", and `free` is in bytes."""
        layers, width = depth_and_width(model.config)
        room = free - _bytes_for_weights(model)
        fitting = room // (_BYTES_PER_ACTIVATION * layers * width * self._length)
        checkpoints = fitting < 1 and model.supports_gradient_checkpointing
        bench = self._bench(
            model, max(1, min(self._rows, fitting)), self._length, KernelConfig("fp32")
        )
        if checkpoints:
            self._strategy.enable_activation_checkpointing(model)
        try:
            choice = self._choose_on(bench, precision, tries_kernels)
            # A few layers may have stood in for the model.
            choice.tokens_per_second *= layers / depth_and_width(self._model_config)[0]
            return choice
        finally:
            bench.close()
            if checkpoints:
                self._strategy.disable_activation_checkpointing(model)

    def _choose_on(self, bench: Benchmark, precision: str, tries_kernels: bool) -> Choice:
        choice, half = self.untried(precision), devices.half_precision(self._device)
        if precision == "auto" and half:
            verdict = bench.check_precision(half)
            if verdict.is_faulty:
                choice, half = Choice(KernelConfig("fp32"), [verdict]), None

        for name in (*ATTENTIONS, FUSED_LOSS, TARGETS_ONLY, TF32) if tries_kernels else ():
            if reason := self._why_not(name, choice.config.precision):
                choice.verdicts.append(Verdict(name, "not tried", reason))
                continue
            # A further attention kernel takes the place of the one that has won so far.
            others = [k for k in choice.config.kernels if not {k, name} <= ATTENTIONS.keys()]
            new = KernelConfig(choice.config.precision, (*others, name))
            self._try(bench, choice, name, new, len(others) == len(choice.config.kernels))

        if precision == "auto" and half:
            other = half if choice.config.precision == "fp32" else "fp32"
            kernels = (*choice.config.kernels, TF32) if tries_kernels else ()
            suited = dict.fromkeys(name for name in kernels if not self._why_not(name, other))
            self._try(bench, choice, other, KernelConfig(other, tuple(suited)), False)
        return choice

    def try_optimizer(self, choice: Choice) -> Choice:
        """Add Muon in bf16 to a choice, where it suits. Its trial repays even the shortest run."""
        is_muon = isinstance(self._workload.optimizer, MuonWithAdamW)
        if self._is_cpu and is_muon and choice.config.precision == "bf16" and not self._is_toy:
            choice.verdicts.append(try_bf16_muon())
            if choice.verdicts[-1].outcome == "quicker":
                choice.config = choice.config.plus(BF16_MUON)
        return choice

    def _try(
        self, bench: Benchmark, choice: Choice, name: str, new: KernelConfig, expected: bool
    ) -> None:
        verdict = bench.try_config(name, new, choice.config, expected)
        choice.verdicts.append(verdict)
        if verdict.outcome == "quicker":
            choice.config = new
        if verdict.seconds:
            choice.tokens_per_second = bench.tokens / verdict.seconds

    def try_compiling(self, model: Any, choice: Choice, rows: int) -> Choice:
        """Add compiling to a choice, for micro-batches of these rows."""
        speed, config = choice.tokens_per_second, choice.config
        left = min(self._run_tokens / speed, self._budget.seconds)
        reason = self._why_not(COMPILED, config.precision)
        if not reason and left < _SECONDS_FOR_COMPILING:
            reason = _TOO_SHORT
        result = Choice(config, list(choice.verdicts), speed)
        if reason:
            result.verdicts.append(Verdict(COMPILED, "not tried", reason))
            return result
        bench = self._bench(model, rows, self._workload.seq_len, config)
        try:
            self._try(bench, result, COMPILED, config.plus(COMPILED), True)
        finally:
            bench.close()
        return result

    def confirm_compiling(self, model: Any, choice: Choice, rows: int) -> Choice:
        """A verdict or a run may remember that compiling works, and the compiler be gone since."""
        if COMPILED not in choice.config.kernels:
            return choice
        bench = self._bench(model, rows, self._workload.seq_len, choice.config)
        verdict = bench.rehearse(COMPILED, choice.config)
        bench.close()
        if verdict is None:
            return choice
        others = [earlier for earlier in choice.verdicts if earlier.name != COMPILED]
        return Choice(choice.without({COMPILED}).config, [*others, verdict])

    def _bench(self, model: Any, rows: int, length: int, truth: KernelConfig) -> Benchmark:
        share = self._workload.target_share
        batch = trial_rows(self._model_config, rows, length, share or 0)
        if share is None:
            batch, loss = self._with_own_labels(model, batch["input_ids"])
        else:  # Another objective may want other rows, but it computes the same model.
            batch, loss = self._with_token_targets(model, batch)
        return Benchmark(model, loss, batch, truth, self._budget.reuses_verdicts)

    def _with_token_targets(self, model: Any, rows: Batch) -> tuple[Batch, _MeanLoss]:
        # A row's first token is no target, so rolling it to the end is harmless.
        labels = rows["labels"] if self._family.is_masked else rows["labels"].roll(-1, dims=1)
        indices = (labels.flatten() != IGNORED).nonzero().squeeze(1)
        batch = rows | {"target_indices": indices, "targets": labels.flatten()[indices]}
        return batch, lambda inputs: cross_entropy_sum(model, inputs, False) / len(indices)

    def _with_own_labels(self, model: Any, ids: Tensor) -> tuple[Batch, _MeanLoss]:
        """Give made-up tokens the rest of the objective's example row."""
        objective, (rows, length) = self._workload.objective(False), ids.shape
        row = objective.example_row(0)
        row["attention_mask"][:, length:] = 0
        # Only the objective knows which of its tensors have a column for each token.
        row |= next(objective.make_inputs(row))
        batch = {name: x.repeat_interleave(rows, dim=0) for name, x in row.items()}
        batch["input_ids"] = ids
        count = objective.count(batch)
        return batch, lambda inputs: objective.loss(model, inputs)["loss"] / count

    def _why_not(self, name: str, precision: str) -> str:
        """Say why a kernel cannot help this run, or return nothing if it may."""
        family, config, device = self._family, self._model_config, self._device
        is_half, is_cuda = precision != "fp32", device.type == "cuda"
        if name == TF32:
            return _first(
                (not devices.is_sm80_or_later(device), "it needs a GPU of sm80 or later"),
                (is_half, "it is for fp32"),
            )
        if self._workload.target_share is None:
            return "it does not know this head"
        if not family.has_known_layers:
            return "it does not know this architecture"
        if reason := self._workload.unsuited_kernels.get(name):
            return reason
        is_split = isinstance(self._strategy, TensorParallel)
        is_small_gain = self._is_cpu and not self._repays(_PASSES_FOR_SMALL_GAIN)
        if name == FUSED_LOSS:
            return _first(
                (is_split, "the vocabulary is split over the ranks"),
                (bool(family.logit_cap(config)), "this model caps its logits"),
                (self._is_cpu and not is_half, "it gains nothing in fp32 on a CPU"),
                (self._is_cpu and not self._is_loss_heavy, "the loss is too little of a step"),
                (is_small_gain, _TOO_SHORT),
            )
        if name == TARGETS_ONLY:
            return _first(
                (not family.has_bert_layers, "it is for the layers of BERT"),
                (is_split, "the layers are split over the ranks"),
                (is_small_gain, _TOO_SHORT),
            )
        if name == COMPILED:
            return _first(
                (not is_cuda, "it is for CUDA"),
                (is_split, "the layers are split over the ranks"),
            )

        if getattr(config, "attn_logit_softcapping", None):
            return "this model caps its attention scores"
        if name not in self._attentions:
            return "it does not suit this model's attention"
        if name == FLASH:
            return _first(
                (not devices.is_sm80_or_later(device), "it needs a GPU of sm80 or later"),
                (not is_half, "it needs half precision"),
            )
        if name == EFFICIENT:
            # A trial runs without dropout, so this kernel's would go unchecked.
            has_dropout = any(getattr(config, key, 0) for key in _ATTENTION_DROPOUT)
            return _first((not is_cuda, "it is for CUDA"), (has_dropout, "it takes no dropout"))
        if name == PIECEWISE:
            return _first(
                (not self._is_cpu, "it is for a CPU"),
                (self._length < (128 if is_half else 512), "it gains nothing on rows this short"),
                (is_small_gain, _TOO_SHORT),
            )
        return ""


def known_kernels(names: tuple[str, ...]) -> tuple[str, ...]:
    """Leave out those that a later version has stored, and that this one does not have."""
    known = (*ATTENTIONS, FUSED_LOSS, TARGETS_ONLY, TF32, BF16_MUON, COMPILED)
    return tuple(name for name in names if name in known)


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
