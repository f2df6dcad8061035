"""Reading the files of a task, and checking their labels against one another."""

import math
from collections.abc import Callable
from typing import NamedTuple

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import first_few, plural
from corpusmill._finetune.examples import Columns, Example, LabelledFile, count_labels
from corpusmill._finetune.settings import FinetuneOptions
from corpusmill._read.settings import ReadSettings
from corpusmill._run.recipe import Task

Reader = Callable[[str, Columns, ReadSettings, Console], LabelledFile]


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


def read_files(
    file: str, read: Reader, kept: Task | None, options: FinetuneOptions, console: Console
) -> TaskFiles:
    """Read all the files by the same columns, which for a run that goes on are those `kept`."""
    settings = options.examples
    columns = Columns(settings.text_key, settings.label_key or "")
    if kept:
        columns = Columns(columns.text_keys or kept.text_keys, columns.label_key or kept.label_key)
    data = read(file, columns, options.read, console)
    validation, test = (
        read(name, data.columns, options.read, console) if name else None
        for name in (settings.validation, settings.test)
    )
    return TaskFiles(data, validation.examples if validation else [], test)


def listed(labels: list[str]) -> str:
    return first_few([repr(label[:40]) for label in labels], 5)


def check_labels(files: TaskFiles, validation: str | None, unit: str, console: Console) -> None:
    """Check that the column holds classes, and that the other files have the same."""
    file, labels = files.data.name, files.labels
    others = [(files.test.name, files.test.examples)] if files.test else []
    if validation and files.validation:
        others.append((validation, files.validation))
    for name, examples in others:
        counts = count_labels(examples)
        unseen = [label for label, _ in counts.most_common() if label not in labels]
        if len(unseen) == len(counts):
            raise CorpusmillError(
                f"{name} and {file} have no label in common: one has {listed(unseen)}, the other "
                f"{listed(labels)}. Spell them alike."
            )
        if unseen:
            count = sum(counts[label] for label in unseen)
            affected = plural(count, unit)
            console.warn(
                f"{name} has {plural(len(unseen), 'label')} that {file} lacks: {listed(unseen)}. "
                f"The model cannot give those, so it gets {affected} wrong for certain."
            )
    _check_classes(files.data, unit)


def _check_classes(data: LabelledFile, unit: str) -> None:
    counts = count_labels(data.examples)
    column = f"{data.name}, column {data.columns.label_key}"
    if len(counts) == 1:
        raise CorpusmillError(
            f"{column}: every label is {listed(list(counts))}, so there is nothing to tell apart. "
            "Add examples of another class, or name another column with --label-key."
        )
    if unit == "text" and len(counts) > max(20, len(data.examples) / 2):
        raise CorpusmillError(
            f"{column}: {len(data.examples):,} texts have {len(counts):,} different labels, such "
            f"as {listed(list(counts))}. A classifier needs several examples of each class. "
            "Name the column of classes with --label-key."
        )
