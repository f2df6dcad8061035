"""Trying one way to compute a model against another: is it right, and is it quicker?

A trial takes forward and backward passes on made-up rows, and changes no weight. So its verdict
holds for any corpus. It is stored in the cache folder, under the device, the libraries, the model
and the rows' shape.

The loss and each weight's gradient are compared with `transformers`' in fp32, with fresh weights
and without dropout. The new way then takes turns with the best so far, and the best times decide.
"""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from corpusmill._base.errors import first_line
from corpusmill._base.files import cache_folder, read_optional_json, write_json
from corpusmill._base.hashing import digest
from corpusmill._device import devices
from corpusmill._model.configs import depth_and_width
from corpusmill._model.families import Batch, family_of
from corpusmill._model.forward import autocast, kernels_of, to_device, torch_settings
from corpusmill._model.kernels import switching
from corpusmill._rows.masking import IGNORED
from corpusmill._train.optimizers import orthogonalize

# A gradient may be this far from the plain one's in fp32, as a share of its norm.
_FP32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.08
_PRECISION_TOLERANCE = 0.25  # This is for the whole gradient, in half precision without kernels.
_ROUNDING_FACTOR = 3  # A kernel may also round this much worse than the plain computation does.
_NEGLIGIBLE_SHARE = 0.05  # Below this share of the median norm, a gradient is mostly rounding.
_LOSS_SCALE = 256  # Without it, small gradients would vanish in fp16.
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 8
_CLEAR_LEAD, _LEAD_OF_A_SURPRISE = 1.1, 1.05
OUT_OF_MEMORY = "the trial ran out of memory"
_QUERY_OR_KEY = re.compile(r"(query|key|[qk]_proj|c_attn|qkv|qkv_proj|query_key_value)\.weight$")
# The rows take turns at these: each number is a piece's share of the row, and the rest is padding.
_LAYOUTS = ((0.59, 0.07, 0.31), (1.0,), (0.23, 0.77), (0.02, 0.5, 0.19, 0.28))


class KernelConfig(NamedTuple):
    """One way to compute a model: a precision, and the kernels that are used in it."""

    precision: str
    kernels: tuple[str, ...] = ()

    def plus(self, kernel: str) -> "KernelConfig":
        return self._replace(kernels=(*self.kernels, kernel))


class Verdict(msgspec.Struct, frozen=True):
    """What became of a kernel or a precision."""

    name: str
    outcome: Literal["quicker", "no quicker", "wrong", "failed", "not tried"]
    reason: str = ""
    error: float | None = None  # The worst gradient is this far off, as a share of its norm.
    speedup: float | None = None
    seconds: float | None = None  # A pass took so long, in the config that has won.

    @property
    def is_faulty(self) -> bool:
        return self.outcome in ("wrong", "failed")

    def describe(self) -> str:
        if self.speedup is None:
            return f"{self.outcome}: {self.reason}"
        return f"{self.outcome}: {self.speedup:.2f} times the speed, error {self.error:.1e}"


def trial_rows(config: Any, rows: int, length: int, target_share: float) -> Batch:
    """Return rows of random tokens, in uneven pieces and with padding, as a corpus gives them."""
    family, generator = family_of(config), torch.Generator().manual_seed(0)
    positions, mask = torch.zeros(2, rows, length, dtype=torch.long)
    for row in range(rows):
        shares = _LAYOUTS[row % len(_LAYOUTS)]
        if not family.keeps_documents_apart:
            shares = (sum(shares),)
        start = 0
        for share in shares:
            stop = min(length, start + max(2, int(share * length)))
            if start < stop:
                positions[row, start:stop], mask[row, start:stop] = torch.arange(stop - start), 1
            start = stop + family.gap(config)

    ids = torch.randint(config.get_text_config().vocab_size, (rows, length), generator=generator)
    ids[mask == 0] = getattr(config, "pad_token_id", None) or 0
    is_target = positions > 0
    if family.is_masked:
        is_target &= torch.rand(ids.shape, generator=generator) < target_share
        is_target[:, 1] = True
    labels = torch.where(is_target, ids, IGNORED)
    return {"input_ids": ids, "labels": labels, "position_ids": positions, "attention_mask": mask}


class _Outcome(NamedTuple):
    loss: Tensor
    gradients: dict[str, Tensor]


class Benchmark:
    """A model and a micro-batch, on which kernel configs are tried."""

    def __init__(
        self,
        model: Any,
        loss: Callable[[Batch], Tensor],
        batch: Batch,
        truth: KernelConfig,
        remembers: bool = True,
    ) -> None:
        """All is compared with the results of `truth`. Without `remembers`, it is tried anew."""
        self._model, self._loss, self._batch, self._truth = model, loss, batch, truth
        self._device = next(model.parameters()).device
        self.tokens = batch["input_ids"].numel()
        self._true_outcome: _Outcome | None = None
        self._errors: dict[KernelConfig, dict[str, float]] = {}
        self._timers: dict[KernelConfig, _Timer] = {}
        key = digest(
            *(devices.identity_of(self._device), torch.get_num_threads(), _source_digest()),
            *(model.config.to_json_string(), [list(x.shape) for x in batch.values()], truth),
            sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        )
        self._file = cache_folder() / "verdicts" / f"kernels-{key}.json"
        stored = read_optional_json(self._file, dict[str, Verdict]) if remembers else None
        self._verdicts = stored or {}
        # What spoils the device with one model would do so with the next.
        key = digest(devices.identity_of(self._device), _source_digest())
        self._spoilers_file = self._file.with_name(f"spoilers-{key}.json")
        stored = read_optional_json(self._spoilers_file, dict[str, Verdict]) if remembers else None
        self._spoilers = stored or {}

    def try_config(
        self, name: str, new: KernelConfig, old: KernelConfig, is_expected: bool
    ) -> Verdict:
        """Check `new`, and time it against `old`. `is_expected` says if it is likely to win."""

        def trial() -> Verdict:
            error, fault = self._check(new)
            if fault:
                return Verdict(name, "wrong", fault, error if math.isfinite(error) else None)
            for config in (old, new):
                timer = _Timer(partial(self.take_pass, config), partial(self._switch_to, config))
                self._timers.setdefault(config, timer)
            return _race(name, error, self._timers[old], self._timers[new], is_expected)

        return self._remembered(name, f"{new} {old}", trial)

    def check_precision(self, precision: str) -> Verdict:
        """Check the plain computation in this precision, without timing it."""

        def trial() -> Verdict:
            _, fault = self._check(KernelConfig(precision))
            return Verdict(precision, "wrong" if fault else "not tried", fault)

        return self._remembered(precision, precision, trial)

    def rehearse(self, name: str, config: KernelConfig) -> Verdict | None:
        """Return a verdict if a config that was right earlier now fails, as a compiler may."""
        if name in self._spoilers:
            return self._spoilers[name]
        try:
            self.take_pass(config)
        except Exception as error:  # A compiler raises anything.
            # The run itself knows what to do about a lack of memory.
            if not devices.is_out_of_memory(error):
                return self._failed(name, error)
        return None

    def take_pass(self, config: KernelConfig) -> Tensor:
        """Compute the loss and the gradients. Return the loss once the device is done."""
        model, device = self._model, self._device
        self._switch_to(config)
        with torch.enable_grad(), torch_settings(model, device):
            with autocast(device, config.precision):
                loss = self._loss(to_device(model, self._batch, device))
            (loss * _LOSS_SCALE).backward()  # type: ignore[no-untyped-call]
        devices.wait(device)
        return loss.detach()

    def _switch_to(self, config: KernelConfig) -> None:
        self._model.zero_grad()
        if kernels_of(self._model).names != config.kernels:
            switching.use_kernels(self._model, config.kernels)

    def close(self) -> None:
        """Leave the model as it came."""
        self._true_outcome = None
        self._timers.clear()
        self._switch_to(KernelConfig(self._truth.precision))

    def _remembered(self, name: str, key: str, trial: Callable[[], Verdict]) -> Verdict:
        if known := self._spoilers.get(name) or self._verdicts.get(key):
            return known
        try:
            verdict = trial()
        except Exception as error:  # Whatever a kernel raises, the run can do without it.
            verdict = self._failed(name, error)
            # These two are not remembered, since tomorrow there may be more memory, or a compiler.
            if devices.is_out_of_memory(error):
                return Verdict(name, "not tried", OUT_OF_MEMORY)
            if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                return verdict
        self._verdicts[key] = verdict
        with suppress(OSError):
            write_json(self._file, self._verdicts)
        return verdict

    def _failed(self, name: str, error: Exception) -> Verdict:
        """Return the verdict, unless the fault has spoilt the GPU for the rest of the process."""
        verdict = Verdict(name, "failed", first_line(error))
        try:
            devices.require_unspoilt(self._device, name)
        except devices.SpoiltDeviceError:
            with suppress(OSError):
                write_json(self._spoilers_file, self._spoilers | {name: verdict})
            raise
        return verdict

    def _check(self, config: KernelConfig) -> tuple[float, str]:
        """Return the worst error, and what is wrong if it is too large."""
        is_exact = config.precision == "fp32" and switching.TF32 not in config.kernels
        tolerance = _FP32_TOLERANCE if is_exact else _HALF_TOLERANCE
        errors = self._errors_of(config)
        if not config.kernels:  # A layer or a router may round badly, and the model still learn.
            tolerance = _PRECISION_TOLERANCE
            errors = {name: errors[name] for name in ("the loss", "the gradient")}
        rounding: dict[str, float] = {}
        if config.kernels and config.precision != self._truth.precision:
            rounding = self._errors_of(KernelConfig(config.precision))
        for name, error in errors.items():
            if not math.isfinite(error):
                return error, f"{name} is not finite"
            allowed = tolerance / 8 if name == "the loss" else tolerance
            if error > allowed + _ROUNDING_FACTOR * rounding.get(name, 0):
                return error, f"{name} is {error:.1%} off"
        return max(errors.values()), ""

    def _errors_of(self, config: KernelConfig) -> dict[str, float]:
        if config in self._errors:
            return self._errors[config]
        if not self._true_outcome:
            self._true_outcome = self._outcome(self._truth)
        true = self._true_outcome
        found = true if config == self._truth else self._outcome(config)
        names = list(true.gradients)
        norms = torch.stack([true.gradients[name].norm() for name in names])
        # An expert that got a token in one precision may get none in the other.
        gaps = torch.stack([(true.gradients[n] - found.gradients.get(n, 0)).norm() for n in names])
        shares = gaps / norms.clamp(min=_NEGLIGIBLE_SHARE * norms.median())
        self._errors[config] = {
            "the loss": float((found.loss / true.loss - 1).abs()),
            "the gradient": float(gaps.norm() / norms.norm()),
            **{f"the gradient of {n}": x for n, x in zip(names, shares.tolist(), strict=True)},
        }
        return self._errors[config]

    def _outcome(self, config: KernelConfig) -> _Outcome:
        # Each kernel draws its own dropout. What an unknown model still draws is at least seeded.
        torch.manual_seed(0)
        with _without_dropout(self._model), _with_sharp_attention(self._model):
            loss = self.take_pass(config)
        parameters = self._model.named_parameters()
        return _Outcome(loss, {name: p.grad for name, p in parameters if p.grad is not None})


def try_bf16_muon() -> Verdict:
    """This takes a tenth of a second on a CPU, and needs no model."""
    stack = torch.randn(2, 256, 512, generator=torch.Generator())
    old, new = (_Timer(partial(orthogonalize, stack, x)) for x in (torch.float32, torch.bfloat16))
    plain = old.work()
    error = float((new.work() - plain).norm() / plain.norm())
    if not error < _HALF_TOLERANCE:
        return Verdict(switching.BF16_MUON, "wrong", f"its update is {error:.0%} off")
    return _race(switching.BF16_MUON, error, old, new, is_expected=True)


class _Timer:
    """Some work, and the times that it has taken."""

    def __init__(
        self, work: Callable[[], Tensor], get_ready: Callable[[], None] = lambda: None
    ) -> None:
        self.work, self._get_ready = work, get_ready
        self._times: list[float] = []

    def best_of(self, rounds: int) -> float:
        while len(self._times) < rounds:
            self._get_ready()
            began = time.perf_counter()
            self.work()
            self._times.append(time.perf_counter() - began)
        return min(self._times)


def _race(name: str, error: float, old: _Timer, new: _Timer, is_expected: bool) -> Verdict:
    """Time the two in turns, and compare their best times.

    Noise should not decide, or two runs of one command would round differently. So a close or
    surprising result gets more rounds, and a surprise counts only with a lead.
    """
    for rounds in range(1, _MOST_ROUNDS + 1):
        before, after = old.best_of(rounds), new.best_of(rounds)
        speedup = before / after
        if rounds >= _LEAST_ROUNDS and (speedup if is_expected else 1 / speedup) > _CLEAR_LEAD:
            break
    if speedup > (1 if is_expected else _LEAD_OF_A_SURPRISE):
        return Verdict(name, "quicker", "", error, speedup, after)
    return Verdict(name, "no quicker", "", error, speedup, before)


@cache
def _source_digest() -> str:
    """A verdict holds only for the code that it was reached on."""
    files = [Path(__file__), *sorted(Path(switching.__file__).parent.glob("*.py"))]
    return digest([path.read_text("utf-8") for path in files])


@contextmanager
def _with_sharp_attention(model: Any) -> Iterator[None]:
    """Fresh weights attend to all keys alike, and would hide a fault in the scores.

    So queries and keys are scaled up to a variance of about 1, by a power of 2 that undoes exactly.
    """
    width = depth_and_width(model.config)[1]
    matrices = [p.data for name, p in model.named_parameters() if _QUERY_OR_KEY.search(name)]
    gain = float(matrices[0].std()) * math.sqrt(width) if matrices else 0
    factor = 2.0 ** max(0, math.floor(-math.log2(gain))) if gain else 1.0
    for matrix in matrices:
        matrix *= factor
    try:
        yield
    finally:
        for matrix in matrices:
            matrix /= factor


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """`eval` would also turn off activation checkpointing, and BigBird's random blocks."""
    with ExitStack() as undo:
        for module in model.modules():
            for name, rate in list(vars(module).items()):
                is_rate = name == "p" if isinstance(module, nn.Dropout) else "drop" in name
                if is_rate and isinstance(rate, float) and rate:
                    undo.callback(setattr, module, name, rate)
                    setattr(module, name, 0.0)
        yield
