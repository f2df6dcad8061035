"""Trying one way to compute a model against another: is it right, and is it quicker?

A trial takes forward and backward passes on made-up rows, and changes no weight. Its verdict is
stored in the cache folder, under the device, the libraries, the model and the rows' shape.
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
from corpusmill._device import accelerators, devices
from corpusmill._model.configs import depth_and_width
from corpusmill._model.families import Batch
from corpusmill._model.kernels import switching
from corpusmill._model.kernels.switching import Kernels
from corpusmill._train.muon import orthogonalize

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


class Setting(NamedTuple):
    """One way to compute a model."""

    precision: str
    kernels: Kernels = ()

    def plus(self, kernel: str) -> "Setting":
        return self._replace(kernels=(*self.kernels, kernel))


class Verdict(msgspec.Struct, frozen=True):
    """What became of a kernel or a precision."""

    name: str
    outcome: Literal["quicker", "no quicker", "wrong", "failed", "not tried"]
    reason: str = ""
    error: float | None = None  # The worst gradient is this far off, as a share of its norm.
    speedup: float | None = None
    seconds: float | None = None  # A pass took so long, in the setting that has won.

    @property
    def is_faulty(self) -> bool:
        return self.outcome in ("wrong", "failed")

    def describe(self) -> str:
        if self.speedup is None:
            return f"{self.outcome}: {self.reason}"
        return f"{self.outcome}: {self.speedup:.2f} times the speed, error {self.error:.1e}"


class _Outcome(NamedTuple):
    loss: Tensor
    gradients: dict[str, Tensor]


class Bench:
    """A model and a micro-batch, on which settings are tried."""

    def __init__(
        self,
        model: Any,
        loss: Callable[[Batch], Tensor],
        batch: Batch,
        truth: Setting,
        remembers: bool = True,
    ) -> None:
        """All is compared with the results of `truth`. Without `remembers`, it is tried anew."""
        self._model, self._loss, self._batch, self._truth = model, loss, batch, truth
        self._device = next(model.parameters()).device
        self.tokens = batch["input_ids"].numel()
        self._true_outcome: _Outcome | None = None
        self._errors: dict[Setting, dict[str, float]] = {}
        self._timers: dict[Setting, _Timer] = {}
        key = digest(
            *(devices.identity_of(self._device), torch.get_num_threads(), _source_digest()),
            *(model.config.to_json_string(), [list(x.shape) for x in batch.values()], truth),
            sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        )
        self._file = cache_folder() / "verdicts" / f"kernels-{key}.json"
        stored = read_optional_json(self._file, dict[str, Verdict]) if remembers else None
        self._verdicts = stored or {}

    def try_setting(self, name: str, new: Setting, old: Setting, is_expected: bool) -> Verdict:
        """Check `new`, and time it against `old`. `is_expected` says if it is likely to win."""

        def trial() -> Verdict:
            error, fault = self._check(new)
            if fault:
                return Verdict(name, "wrong", fault, error if math.isfinite(error) else None)
            for setting in (old, new):
                timer = _Timer(partial(self.take_pass, setting), partial(self._switch_to, setting))
                self._timers.setdefault(setting, timer)
            return _race(name, error, self._timers[old], self._timers[new], is_expected)

        return self._remembered(name, f"{new} {old}", trial)

    def check_precision(self, precision: str) -> Verdict:
        """Check the plain computation in this precision, without timing it."""

        def trial() -> Verdict:
            _, fault = self._check(Setting(precision))
            return Verdict(precision, "wrong" if fault else "not tried", fault)

        return self._remembered(precision, precision, trial)

    def rehearse(self, name: str, setting: Setting) -> Verdict | None:
        """Return a verdict if a setting that was right earlier now fails, as a compiler may."""
        try:
            self.take_pass(setting)
        except Exception as error:  # A compiler raises anything.
            # The run itself knows what to do about a lack of memory.
            if not devices.is_out_of_memory(error):
                return Verdict(name, "failed", first_line(error))
        return None

    def take_pass(self, setting: Setting) -> Tensor:
        """Compute the loss and the gradients. Return the loss once the device is done."""
        model, device = self._model, self._device
        self._switch_to(setting)
        with torch.enable_grad(), switching.torch_settings(model, device):
            with devices.autocast(device, setting.precision):
                loss = self._loss(switching.to_device(model, self._batch, device))
            (loss * _LOSS_SCALE).backward()  # type: ignore[no-untyped-call]
        accelerators.wait(device)
        return loss.detach()

    def _switch_to(self, setting: Setting) -> None:
        self._model.zero_grad()
        if switching.kernels_of(self._model) != setting.kernels:
            switching.use_kernels(self._model, setting.kernels)

    def close(self) -> None:
        """Leave the model as it came."""
        self._true_outcome = None
        self._timers.clear()
        self._switch_to(Setting(self._truth.precision))

    def _remembered(self, name: str, key: str, trial: Callable[[], Verdict]) -> Verdict:
        if key in self._verdicts:
            return self._verdicts[key]
        try:
            verdict = trial()
        except Exception as error:  # Whatever a kernel raises, the run can do without it.
            verdict = Verdict(name, "failed", first_line(error))
            # These two are not remembered, since tomorrow there may be more memory, or a compiler.
            if devices.is_out_of_memory(error):
                return Verdict(name, "not tried", OUT_OF_MEMORY)
            if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                return verdict
        self._verdicts[key] = verdict
        with suppress(OSError):
            write_json(self._file, self._verdicts)
        return verdict

    def _check(self, setting: Setting) -> tuple[float, str]:
        """Return the worst error, and what is wrong if it is too large."""
        is_exact = setting.precision == "fp32" and switching.TF32 not in setting.kernels
        tolerance = _FP32_TOLERANCE if is_exact else _HALF_TOLERANCE
        errors = self._errors_of(setting)
        if not setting.kernels:  # A layer or a router may round badly, and the model still learn.
            tolerance = _PRECISION_TOLERANCE
            errors = {name: errors[name] for name in ("the loss", "the gradient")}
        rounding: dict[str, float] = {}
        if setting.kernels and setting.precision != self._truth.precision:
            rounding = self._errors_of(Setting(setting.precision))
        for name, error in errors.items():
            if not math.isfinite(error):
                return error, f"{name} is not finite"
            allowed = tolerance / 8 if name == "the loss" else tolerance
            if error > allowed + _ROUNDING_FACTOR * rounding.get(name, 0):
                return error, f"{name} is {error:.1%} off"
        return max(errors.values()), ""

    def _errors_of(self, setting: Setting) -> dict[str, float]:
        if setting in self._errors:
            return self._errors[setting]
        if not self._true_outcome:
            self._true_outcome = self._outcome(self._truth)
        true = self._true_outcome
        found = true if setting == self._truth else self._outcome(setting)
        names = list(true.gradients)
        norms = torch.stack([true.gradients[name].norm() for name in names])
        # An expert that got a token in one precision may get none in the other.
        gaps = torch.stack([(true.gradients[n] - found.gradients.get(n, 0)).norm() for n in names])
        shares = gaps / norms.clamp(min=_NEGLIGIBLE_SHARE * norms.median())
        self._errors[setting] = {
            "the loss": float((found.loss / true.loss - 1).abs()),
            "the gradient": float(gaps.norm() / norms.norm()),
            **{f"the gradient of {n}": x for n, x in zip(names, shares.tolist(), strict=True)},
        }
        return self._errors[setting]

    def _outcome(self, setting: Setting) -> _Outcome:
        # Each kernel draws its own dropout. What an unknown model still draws is at least seeded.
        accelerators.seed(self._device, 0)
        with _without_dropout(self._model), _with_sharp_attention(self._model):
            loss = self.take_pass(setting)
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
    """`eval` would also turn off recomputation, and BigBird's random blocks."""
    with ExitStack() as undo:
        for module in model.modules():
            for name, rate in list(vars(module).items()):
                is_rate = name == "p" if isinstance(module, nn.Dropout) else "drop" in name
                if is_rate and isinstance(rate, float) and rate:
                    undo.callback(setattr, module, name, rate)
                    setattr(module, name, 0.0)
        yield
