"""Cleaning a task's files: one spelling for each label, and no test example among the others."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_bytes, write_bytes
from corpusmill._base.hashing import digest
from corpusmill._base.units import plural
from corpusmill._finetune.examples import Example, count_labels, text_key
from corpusmill._finetune.files import TaskFiles, listed
from corpusmill._run.folder import Run

_LEFT_OUT = "left-out.jsonl"


class Cleaned(NamedTuple):
    """The files that a run trains on, and how they came from those that were read."""

    files: TaskFiles
    spellings: dict[str, str]  # It maps each label that was replaced to the one in its place.
    left_out: list[Example]
    fingerprint: str

    def announce(self, console: Console) -> None:
        if self.spellings:
            console.say(
                f"Labels differ only in case or spaces: {listed(list(self.spellings))} "
                f"read as {listed(list(self.spellings.values()))}."
            )
        if self.left_out:
            count = plural(len(self.left_out), "example")
            console.say(f"Left out, because the test file has the same text: {count}.")

    def save(self, run: Run) -> None:
        """List what was left out, since a later call may name another test file, or none."""
        if self.left_out:
            write_bytes(run.path / _LEFT_OUT, msgspec.json.Encoder().encode_lines(self.left_out))
        else:
            (run.path / _LEFT_OUT).unlink(missing_ok=True)


def clean(files: TaskFiles, spellings: dict[str, str]) -> Cleaned:
    """Clean the files of a new run."""
    tests = files.test.examples if files.test else []
    cleaned = _cleaned(files, spellings, tests)
    if not cleaned.files.data.examples:
        raise tested_on_training_error(files)
    return cleaned


def clean_as_before(
    files: TaskFiles, spellings: dict[str, str], run: Run, fingerprint: str
) -> Cleaned | None:
    """Clean the files as the run's first call did. None means that they have changed since."""

    def candidates() -> Iterator[Cleaned]:
        yield _cleaned(files, spellings, _saved(run))
        yield _cleaned(files, spellings, files.test.examples if files.test else [])
        yield _cleaned(files, {}, [])  # The first releases cleaned nothing.

    return next((found for found in candidates() if found.fingerprint == fingerprint), None)


def tested_on_training_error(files: TaskFiles) -> CorpusmillError:
    assert files.test
    return CorpusmillError(
        f"--test {files.test.name} has every text of {files.data.name}, and a score on what was "
        "trained on says nothing. Leave out --test, and some examples are held out for the score."
    )


def _saved(run: Run) -> list[Example]:
    try:
        return msgspec.json.Decoder(Example).decode_lines(read_bytes(run.path / _LEFT_OUT))
    except (FileNotFoundError, msgspec.DecodeError):
        return []


def _lowered(label: str) -> set[str]:
    """The second form is Turkish, in which KIZGIN is kızgın, but sınır is not sinir."""
    label = " ".join(label.split())
    return {label.casefold(), label.replace("İ", "i").replace("I", "ı").casefold()}


def usual_spellings(files: TaskFiles) -> dict[str, str]:
    """Give each label the commonest of its spellings in the training file."""
    counts = count_labels(files.data.examples)
    others = count_labels([*files.validation, *(files.test.examples if files.test else ())])
    usual: dict[str, str] = {}
    spellings = {}
    for label in [*(label for label, _ in counts.most_common()), *others]:
        forms = sorted(_lowered(label))
        same = next((usual[form] for form in forms if form in usual), None)
        if same is None and label in counts:
            usual |= dict.fromkeys(forms, label)
        elif same and same != label and label not in usual.values():
            spellings[label] = same
    return spellings


def _cleaned(files: TaskFiles, spellings: dict[str, str], tests: list[Example]) -> Cleaned:
    keys = set(map(text_key, tests))

    def respelt(examples: list[Example]) -> list[Example]:
        return [Example(texts, tuple(spellings.get(x, x) for x in own)) for texts, own in examples]

    def kept(examples: list[Example]) -> list[Example]:
        return respelt([example for example in examples if text_key(example) not in keys])

    data, validation = kept(files.data.examples), kept(files.validation)
    test = files.test and files.test._replace(examples=respelt(files.test.examples))
    left_out = [x for x in (*files.data.examples, *files.validation) if text_key(x) in keys]
    cleaned = TaskFiles(files.data._replace(examples=data), validation, test)
    return Cleaned(cleaned, spellings, left_out, digest(data, validation))
