"""A run's recipe: all that decides its result but the number of steps. Chosen once, then kept."""

import os
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_bytes
from corpusmill._base.hashing import digest
from corpusmill._base.settings import flag
from corpusmill._rows.settings import ExampleSettings, ObjectiveName, Packing
from corpusmill._train.settings import TrainOptions

DECAY = 0.2  # the share of steps over which the learning rate falls


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """It is hashed in `Recipe.key`, so a new field needs a default here too."""

    fingerprint: str
    weight: float | None


class Reach(msgspec.Struct, frozen=True):
    """What the family's attention makes of packed rows."""

    keeps_apart: bool
    gap: int


class Recipe(msgspec.Struct, kw_only=True, omit_defaults=True):
    fingerprint: str
    tokenizer: str  # its identity
    model: str
    model_digest: str
    size: str
    init: str | None
    init_type: str | None
    config: dict[str, Any]
    objective: ObjectiveName
    seq_len: int
    batch_size: int
    lr: float
    warmup_steps: int
    weight_decay: float
    dropout: float | None
    seed: int
    packing: Packing
    mask_probability: float
    whole_word_masking: bool
    validation_fraction: float
    examples: dict[str, Any] = {}  # the `ExampleSettings` that are not defaults
    mixture: list[Part] = []
    needs_target: bool = False
    reach: Reach | None = None  # it follows from the rest, and is kept for the viewer

    @property
    def key(self) -> str:
        """Checkpoints carry it. A new field needs a default, so that earlier ones keep theirs."""
        return digest(msgspec.structs.replace(self, reach=None))

    def rate(self, step: int, steps: int) -> float:
        """Warm up, hold, decay. Up to the decay it is the same for any number of steps."""
        decay = (steps + 1 - step) / (steps + 1 - decay_start(steps))
        return self.lr * min(1.0, step / self.warmup_steps) * min(1.0, decay)

    @property
    def example_settings(self) -> ExampleSettings:
        return msgspec.convert(self.examples, ExampleSettings)

    def refuse_changes(self, options: TrainOptions, run: object) -> None:
        mine = msgspec.structs.asdict(self) | msgspec.structs.asdict(self.example_settings)
        asked = options.given_in(options.recipe) | options.given_in(options.rows)
        if "whole_word" in asked:
            asked["whole_word_masking"] = asked.pop("whole_word")
        for name, given in (asked | options.given_in(options.examples)).items():
            kept = mine[name]
            if name == "model":
                is_same = model_digest(given) == self.model_digest
                given = f"{given} (whose content changed)" if given == kept else given
            else:
                is_same = (place_of(given) if name == "init" else given) == kept
            if not is_same:
                was = f"no {flag(name)}" if kept is None else f"{flag(name)} {kept}"
                raise CorpusmillError(
                    f"The run {run} began with {was}, and this call has {flag(name)} {given}. "
                    "Leave that out to go on, or name another --out for a new run."
                )


def decay_start(steps: int) -> int:
    """The last step at the full rate."""
    return steps - int(steps * DECAY)


def place_of(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def model_digest(model: str) -> str:
    """A configuration on disk counts by its content, a family or Hub model by its name."""
    from corpusmill._train.families import FAMILIES

    for path in (Path(model).expanduser(), Path(model).expanduser() / "config.json"):
        if path.is_file() and model not in FAMILIES:
            return digest(read_bytes(path).split())
    return model
