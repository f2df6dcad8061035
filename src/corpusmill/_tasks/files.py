"""Reading the files of a task, checking their labels against one another, and cleaning them.

Clean files have one spelling for each label, and no test example among the others.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_bytes, write_bytes
from corpusmill._base.hashing import digest
from corpusmill._base.units import plural
from corpusmill._run.folder import Run
from corpusmill._tasks.examples import Example, LabelledFile, count_labels, text_key
from corpusmill._tasks.labels import listed

_LEFT_OUT = "left-out.jsonl"


class TaskFiles(NamedTuple):
    """The examples of FILE, of --validation and of --test."""

    data: LabelledFile
    validation: list[Example]
    test: LabelledFile | None

    @property
    def labels(self) -> list[str]:
        """Numbers come first, by their value, and then names."""
        labels = count_labels(self.data.examples)
        return sorted(labels, key=lambda x: (len(x) if x.isdecimal() else math.inf, x))


def check_labels(
    file: LabelledFile, labels: list[str], source: str, unit: str, console: Console
) -> None:
    """Check that a file has the `labels` of `source`."""
    counts, known = count_labels(file.examples), set(labels)
    unseen = [label for label, _ in counts.most_common() if label not in known]
    if unseen and len(unseen) == len(counts):
        raise CorpusmillError(
            f"{file.name} and {source} have no label in common: one has {listed(unseen)}, the "
            f"other {listed(labels)}. Spell them alike."
        )
    if unseen:
        affected = plural(sum(counts[label] for label in unseen), unit)
        console.warn(
            f"{file.name} has {plural(len(unseen), 'label')} that {source} lacks: "
            f"{listed(unseen)}. The model cannot give those, so it gets {affected} wrong for "
            "certain."
        )


def check_classes(data: LabelledFile, unit: str) -> None:
    """Check that the column holds classes."""
    counts = count_labels(data.examples)
    column = f"{data.name}, column {data.columns.label_key}"
    if len({example.labels for example in data.examples} if unit == "set" else counts) == 1:
        raise CorpusmillError(
            f"{column}: every label is {listed(list(counts))}, so there is nothing to tell apart. "
            "Add examples of another class, or name another column with --label-key."
        )
    if unit == "text" and len(counts) > max(20, len(data.examples) / 2):
        raise CorpusmillError(
            f"{column}: {len(data.examples):,} texts have {len(counts):,} different labels, such "
            f"as {listed(list(counts))}. A classifier needs several examples of each class. "
            "Name the column of classes with --label-key. If these are answers to write, leave "
            "that out, and you get the command that learns them. If each cell joins several "
            "labels, give --task multilabel."
        )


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


def usual_spellings(files: TaskFiles, known: Sequence[str] = ()) -> dict[str, str]:
    """Give each label its `known` spelling, or else its commonest in the training file."""
    counts = Counter(known) or count_labels(files.data.examples)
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


def respelt(examples: list[Example], spellings: dict[str, str]) -> list[Example]:
    if not spellings:
        return examples
    return [Example(texts, tuple(spellings.get(x, x) for x in own)) for texts, own in examples]


def _cleaned(files: TaskFiles, spellings: dict[str, str], tests: list[Example]) -> Cleaned:
    keys = set(map(text_key, tests))

    def kept(examples: list[Example]) -> list[Example]:
        return respelt([x for x in examples if text_key(x) not in keys], spellings)

    data, validation = kept(files.data.examples), kept(files.validation)
    test = files.test and files.test._replace(examples=respelt(files.test.examples, spellings))
    left_out = [x for x in (*files.data.examples, *files.validation) if text_key(x) in keys]
    cleaned = TaskFiles(files.data._replace(examples=data), validation, test)
    return Cleaned(cleaned, spellings, left_out, digest(data, validation))
