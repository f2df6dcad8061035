"""The run folder: where its files lie, and the record of what it is."""

import os
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path, read_versioned, remove_abandoned, write_bytes
from corpusmill._base.ownership import RUN_MARKER, refuse_foreign
from corpusmill._tokenize.tokenizer import TokenizerInfo
from corpusmill._train.recipe import Recipe

FORMAT = 1


class Choices(msgspec.Struct, frozen=True):
    """What was chosen for the machine. Using it again keeps a resumed run bit for bit the same."""

    device: str
    precision: str
    micro_batch_size: int
    recompute: bool  # activations are computed again on the way back, to save memory
    parallel: str | None = None
    ranks: int = 1


class Finished(msgspec.Struct):
    steps: int
    files: dict[str, str]  # of model/, with their checksums


class CorpusFacts(msgspec.Struct):
    path: str
    documents: int
    tokens: int
    tokenizer: TokenizerInfo
    others: list[str] = []  # the paths of a mixture's other corpora, which the counts include
    has_chats: bool = False


class RunState(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    sources: dict[str, Any] | None = None  # what `pretrain` made its tokenizer and corpus from
    corpus: CorpusFacts | None = None
    recipe: Recipe | None = None
    steps: int = 0
    parameters: int = 0
    choices: Choices | None = None
    has_saved: bool = False  # so that losing every checkpoint cannot pass for a fresh start
    finished: Finished | None = None


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.marker = self.path / RUN_MARKER
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.plot = self.path / "loss.svg"
        self.model = self.path / "model"
        self.tokenizer = self.path / "tokenizer"
        self.corpus = self.path / "corpus"
        self.heartbeat = self.path / "heartbeat.json"

    def __str__(self) -> str:
        return display_path(self.path)

    def _records(self) -> list[Path]:
        """Every checkpoint holds a copy, for when a drive has lost this small file."""
        copies = sorted(self.checkpoints.glob(f"step-*[0-9]/{RUN_MARKER}"), reverse=True)
        return [self.marker, *copies] if self.marker.exists() else copies

    def record_or_new(self) -> RunState:
        if self._records():
            return self.record()
        refuse_foreign(self.path, RUN_MARKER, "a run")
        return RunState()

    def record(self) -> RunState:
        if not (paths := self._records()):
            what = "is not a run" if self.path.exists() else "does not exist"
            raise CorpusmillError(f"{self} {what}. Name the --out folder of `train` or `pretrain`.")
        for path in paths:
            try:
                return read_versioned(path, RunState, FORMAT, f"The run {self}")
            except ValueError:
                continue
        raise CorpusmillError(
            f"{display_path(self.marker)} is damaged, and no checkpoint has a copy. "
            "If a drive is still "
            "uploading it, wait; otherwise name another --out to start again."
        )

    def save(self, record: RunState, folder: Path | None = None) -> None:
        data = msgspec.json.format(msgspec.json.encode(record)) + b"\n"
        write_bytes((folder or self.path) / RUN_MARKER, data)

    def sweep(self) -> None:
        """Clear away what killed calls left half written."""
        for folder in (self.path, self.checkpoints, self.tokenizer):
            remove_abandoned(folder.glob("*.tmp"))
