"""Checkpoints, a folder each: which to go on from, how one comes to count, and which to keep."""

import math
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.files import atomic_write, display_path, retry, temporary_name
from corpusmill._base.ownership import RUN_MARKER
from corpusmill._train.ranks import Ranks
from corpusmill._train.recipe import DECAY, decay_start
from corpusmill._train.run import Run, RunState
from corpusmill._train.shards import Shard
from corpusmill._train.stored import STATE, About, Stored, write_shard, write_state

KEPT = 3  # a drive that uploads late may lose the newest two
_NAME = re.compile(r"step-(\d{8,})")

Tensors = list[tuple[str, Shard]]


class Checkpoints:
    def __init__(self, run: Run, record: RunState, console: Console, ranks: Ranks) -> None:
        self._run, self._record, self._console, self._ranks = run, record, console, ranks
        self._recipe = record.recipe.key if record.recipe else ""
        self._useless: set[int] = set()
        self.metrics = b""  # up to the step that was restored

    def _folder(self, step: int) -> Path:
        return self._run.checkpoints / f"step-{step:08d}"

    def _begun(self) -> set[int]:
        names = (_NAME.fullmatch(path.name) for path in self._run.checkpoints.glob("step-*"))
        return {int(name[1]) for name in names if name}

    def steps(self) -> list[int]:
        """Newest first. Shards alone are what a kill left of a save, and no damage."""
        return [
            step
            for step in sorted(self._begun(), reverse=True)
            if any((self._folder(step) / name).exists() for name in (STATE, RUN_MARKER))
        ]

    def restore(self, load: Callable[[Stored], None], steps: int) -> int:
        """Load the newest checkpoint that is whole and on the way to `steps`. Return its step."""
        whole = 0
        for step in self._ranks.led(self.steps):
            try:
                with self._ranks.apart():
                    is_loaded = self._load(step, load, steps)
                if is_loaded:
                    return step
                whole = step
            except DamagedError as error:
                self._console.warn(f"{error} That checkpoint is damaged; trying an older one.")
            self._useless.add(step)
        if self._useless or self._record.has_saved:
            lacking, other_way = "", "To start over, name another --out."
            if whole:
                lacking = " from before the decay"
                other_way = f"Or finish it as planned, and start a new run with --init {self._run}."
            elif self._record.choices and max(self._record.choices.ranks, self._ranks.count) > 1:
                other_way = f"Every machine needs the files that all ranks wrote. {other_way}"
            raise CorpusmillError(
                f"No checkpoint{lacking} in {display_path(self._run.checkpoints)} is whole, so the "
                "run "
                f"cannot go on. If a drive is still uploading, wait and try again. {other_way}"
            )
        return 0

    def _load(self, step: int, load: Callable[[Stored], None], steps: int) -> bool:
        stored = Stored(self._folder(step))
        about = stored.about
        if (about.recipe, about.step) != (self._recipe, step):
            raise DamagedError(f"{display_path(self._folder(step))} belongs to another run.")
        if about.steps == steps or step <= decay_start(min(about.steps, steps)):
            load(stored)
            self.metrics = stored.metrics()
            return True
        if steps < about.steps:  # going back would throw work away
            least = min(about.steps, math.ceil(step / (1 - DECAY)))
            raise CorpusmillError(
                f"The run {self._run} is at step {step:,}, past where --steps {steps} "
                f"would start its decay. Give at least {least}, or name another --out."
            )
        return False

    def save(self, step: int, tensors: Tensors, scaler: dict[str, object], metrics: bytes) -> None:
        """All ranks call this. None needs to see another's files."""
        about, ranks = About(self._recipe, step, self._record.steps, scaler), self._ranks
        if split := [(name, shard) for name, shard in tensors if shard.cut]:
            about.shards = self._write_shards(step, split)
        common = [(name, shard) for name, shard in tensors if not shard.cut]
        commit = self._commit_shards if split else self._write_whole
        ranks.led(lambda: retry(lambda: commit(common, metrics, about)))
        self._useless.discard(step)
        kept = ranks.led(self._tidy)
        with ranks.apart():
            if ranks.is_first_here and ranks.count > 1:  # its folder may be its own
                self._clear(self._begun() - set(kept), about)

    def _write_whole(self, tensors: Tensors, metrics: bytes, about: About) -> None:
        folder = self._folder(about.step)
        temporary = temporary_name(folder)
        temporary.mkdir(parents=True)
        try:
            with (temporary / STATE).open("wb") as file:
                write_state(file, tensors, metrics, about)
            self._record.has_saved = True
            self._run.save(self._record, temporary)
            shutil.rmtree(folder, ignore_errors=True)
            temporary.rename(folder)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        self._run.save(self._record)

    def _write_shards(self, step: int, tensors: Tensors) -> dict[str, str]:
        """Under names that no other save has, so an earlier one of this step stays whole."""
        ranks, folder = self._ranks, self._folder(step)
        path = folder / f"shard-{ranks.rank:05d}-{os.urandom(4).hex()}.bin"
        try:
            with ranks.apart():
                folder.mkdir(parents=True, exist_ok=True)
                checksum = retry(lambda: write_shard(path, tensors, step))
        except CorpusmillError:
            with suppress(OSError):
                path.unlink(missing_ok=True)
                folder.rmdir()
            raise
        return dict(ranks.gather((path.name, checksum)))

    def _commit_shards(self, tensors: Tensors, metrics: bytes, about: About) -> None:
        folder = self._folder(about.step)
        with atomic_write(folder / STATE) as pending:
            write_state(pending.file, tensors, metrics, about)
        self._record.has_saved = True
        self._run.save(self._record, folder)
        self._run.save(self._record)

    def _tidy(self) -> list[int]:
        """The one from before the decay stays, so that a finished run can be extended."""
        useful = [step for step in self.steps() if step not in self._useless]
        kept = {*useful[:KEPT], decay_start(self._record.steps)} & set(useful)
        for step in self._begun() - kept:
            doomed = temporary_name(self._folder(step))
            self._folder(step).rename(doomed)  # half deleted, it would look like damage
            shutil.rmtree(doomed, ignore_errors=True)
        return list(kept)

    def _clear(self, steps: Iterable[int], newest: About) -> None:
        """Several machines may do this at once, in one folder."""
        for step in steps:
            shutil.rmtree(self._folder(step), ignore_errors=True)
        for path in self._folder(newest.step).glob("*"):
            if path.name not in (STATE, RUN_MARKER, *newest.shards):
                with suppress(OSError):
                    path.unlink()
