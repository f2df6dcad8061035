"""The scores that `eval` and `finetune` keep in a run, for its card and the viewer.

Each is a file of its own in evaluations/, so that calls side by side need no lock.
"""

from collections.abc import Sequence

import msgspec

from corpusmill._base.files import read_optional_json, write_json
from corpusmill._base.hashing import digest
from corpusmill._run.folder import Run


class Score(msgspec.Struct):
    """One figure, as a table shows it."""

    metric: str
    value: float
    standard_error: float | None
    floor: float
    floor_name: str
    is_share: bool  # It lies between 0 and 1, and is shown in per cent.
    digits: int = 3

    def format(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else f"{value:.{self.digits}f}"

    def baseline(self) -> str:
        return f"{self.format(self.floor)} ({self.floor_name})"

    def with_error(self) -> str:
        if self.standard_error is None:
            return self.format(self.value)
        return f"{self.format(self.value)} ± {self.format(self.standard_error).rstrip('%')}"


class Result(msgspec.Struct):
    """The scores of one model on one file."""

    data: str  # This is the file's name, without its folders.
    amount: str  # It says how much was scored, as in "500 pairs".
    step: int
    steps: int  # Extending a run gives other weights at the steps of its decay.
    scores: list[Score]
    caveats: list[str] = []  # Each is a sentence that a reader of the scores must know.
    path: str = ""  # This is the file as it was named, which the card must not show.
    key: str = ""  # Results with the same key are of the same data, whatever the model.

    def replaces(self, other: "Result") -> bool:
        """Tell whether this is of the same data, and of later weights."""
        is_namesake = (self.data, self.amount) == (other.data, other.amount)
        is_same_data = self.key == other.key if other.key else is_namesake
        return is_same_data and (self.step, self.steps) > (other.step, other.steps)


def keep_result(run: Run, result: Result, content_key: str) -> None:
    """Store a result, in place of any for the same weights and the same content."""
    name = f"step-{result.step:08d}-{digest(content_key, result.steps)[:16]}.json"
    write_json(run.evaluations / name, result)


def results_up_to(run: Run, step: int) -> list[Result]:
    """Return the newest result on each file, among those of this step or an earlier one."""
    stored = (read_optional_json(path, Result) for path in sorted(run.evaluations.glob("*.json")))
    results = [result for result in stored if result and result.step <= step]
    newest = (old for old in results if not any(new.replaces(old) for new in results))
    return sorted(newest, key=lambda result: (result.data, result.amount, result.path))


def caveats_of(names: Sequence[str], results: Sequence[Result]) -> list[tuple[str, str]]:
    """Give each caveat once, after the names of the results that it holds for."""
    holders: dict[str, list[str]] = {}
    for name, result in zip(names, results, strict=True):
        for caveat in result.caveats:
            holders.setdefault(caveat, []).append(name)
    return [(", ".join(own), caveat) for caveat, own in holders.items()]


def told_apart(names: Sequence[str]) -> list[str]:
    """Number the names that several files have."""
    return [
        f"{name} ({names[: place + 1].count(name)})" if names.count(name) > 1 else name
        for place, name in enumerate(names)
    ]
