"""Reading the files of a task, and checking their labels against one another."""

import math
from collections import defaultdict
from typing import NamedTuple

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import first_few, plural
from corpusmill._finetune import conll, tables
from corpusmill._finetune.examples import Columns, Example, LabelledFile, count_labels
from corpusmill._finetune.settings import FinetuneOptions
from corpusmill._read import fields
from corpusmill._train.recipe import Task


class TaskFiles(NamedTuple):
    """The examples of FILE, of --validation and of --test."""

    data: LabelledFile
    labels: list[str]
    validation: list[Example]
    test: LabelledFile | None


def read_files(
    file: str, is_tagging: bool, kept: Task | None, options: FinetuneOptions, console: Console
) -> TaskFiles:
    """Read all the files by the same columns, which for a run that goes on are those `kept`."""
    settings = options.examples
    read = conll.read_sentences if is_tagging else tables.read_examples
    columns = Columns(settings.text_key, settings.label_key or "")
    if kept:
        columns = Columns(columns.text_keys or kept.text_keys, columns.label_key or kept.label_key)
    data = read(file, columns, options.read, console)
    labels = _labels_of(data, is_tagging, console)

    def read_other(name: str) -> LabelledFile:
        other = read(name, data.columns, options.read, console)
        counts = count_labels(other.examples)
        unseen = [label for label, _ in counts.most_common() if label not in labels]
        if len(unseen) == len(counts):
            raise CorpusmillError(
                f"{name} and {file} have no label in common: one has {_listed(unseen)}, the other "
                f"{_listed(labels)}. Spell them alike."
            )
        if unseen:
            affected = plural(
                sum(counts[label] for label in unseen), "word" if is_tagging else "text"
            )
            console.warn(
                f"{name} has {plural(len(unseen), 'label')} that {file} lacks: {_listed(unseen)}. "
                f"The model cannot give those, so it gets {affected} wrong for certain."
            )
        return other

    validation = read_other(settings.validation).examples if settings.validation else []
    return TaskFiles(data, labels, validation, read_other(settings.test) if settings.test else None)


def _listed(labels: list[str]) -> str:
    return first_few([repr(label[:40]) for label in labels], 5)


def _labels_of(data: LabelledFile, is_tagging: bool, console: Console) -> list[str]:
    """Check that the column holds classes, and put them in order: numbers by value, then names."""
    counts = count_labels(data.examples)
    column = f"{data.name}, column {data.columns.label_key}"
    if len(counts) == 1:
        raise CorpusmillError(
            f"{column}: every label is {_listed(list(counts))}, so there is nothing to tell apart. "
            "Add examples of another class, or name another column with --label-key."
        )
    if not is_tagging and len(counts) > max(20, len(data.examples) / 2):
        raise CorpusmillError(
            f"{column}: {len(data.examples):,} texts have {len(counts):,} different labels, such "
            f"as {_listed(list(counts))}. A classifier needs several examples of each class. "
            "Name the column of classes with --label-key."
        )
    spellings = defaultdict(list)
    for label in counts:
        spellings[fields.normalize(label)].append(label)
    for alike in spellings.values():
        if len(alike) > 1 and not is_tagging:
            console.warn(
                f"{column}: {_listed(alike)} count as different classes. "
                "If they are one, spell them alike."
            )
    return sorted(counts, key=lambda label: (len(label) if label.isdecimal() else math.inf, label))
