"""Running a classifier, a tagger or a model of numbers on examples, as a pipeline would."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.estimates import Floats
from corpusmill._model.families import Batch
from corpusmill._model.heads import label_logits
from corpusmill._run.pretrained import Pretrained, RunModel, Weights, run_behind
from corpusmill._run.recipe import Classify, Embed, MultiLabel, Regress, Tag, Task
from corpusmill._run.saved_tokenizer import takes_type_ids
from corpusmill._tasks.examples import Example
from corpusmill._tasks.rows import Collator, task_tokenizer
from corpusmill._tasks.rules import TASKS
from corpusmill._tokenize.tokenizer import Tokenizer

Watch = Callable[[Batch, torch.Tensor], None]

LONGEST_ROW = 4096
_EXAMPLES_AT_ONCE = 2048
_TOKENS_AT_ONCE = 2048


def task_of(source: Pretrained) -> Task | None:
    """Return the labels that a model was taught. Of a folder that is no run, its class tells."""
    if run := run_behind(source):
        task = run.recipe.objective
        return task if isinstance(task, Task) and not isinstance(task, Embed) else None
    config = source.config
    name = "".join(config.architectures or ())
    kind: type[Task]
    if name.endswith("ForTokenClassification"):
        kind = Tag
    elif not name.endswith("ForSequenceClassification"):
        return None
    elif config.problem_type == "multi_label_classification":
        kind = MultiLabel
    else:
        kind = Regress if config.num_labels == 1 else Classify
    limits = source.seq_len, source.tokenizer.config.get("model_max_length"), LONGEST_ROW
    length = int(min(filter(None, limits)))
    task = kind(labels=label_names(config), text_keys=[], label_key="", epochs=0, max_length=length)
    return replace(task, any_scheme=True) if isinstance(task, Tag) else task


def label_names(config: Any) -> list[str]:
    return [str(config.id2label[id]) for id in range(config.num_labels)]


class Predictor:
    """A model with its task's rules. It holds few rows at a time."""

    def __init__(self, model: Any, task: Task, tokenizer: Tokenizer) -> None:
        self.model, self.rules = model, TASKS[task.name](task)
        self.encoder = self.rules.encoder(tokenizer)
        # A causal classifier finds the end of a text by this id.
        if model.config.pad_token_id is None:
            model.config.pad_token_id = tokenizer.info.pad
        has_type_ids = takes_type_ids(model.config, task)
        self._collate = Collator.of(task, model.config.pad_token_id, has_type_ids)

    @classmethod
    def of_loaded(cls, source: Pretrained, weights: Weights, task: Task) -> "Predictor":
        """Take a model as its users get it. `task` says how many texts it reads."""
        if weights.missing:
            raise CorpusmillError(
                f"{source.described} has no trained head. Give it one with `corpusmill finetune`."
            )
        tokenizer = source.tokenizer
        if not isinstance(source, RunModel):
            is_pair = len(task.text_keys) == 2
            tokenizer = task_tokenizer(tokenizer, task.head == "tag", is_pair)
        if isinstance(task, Regress):  # Its last layer has these in it by now.
            task = replace(task, mean=0.0, scale=1.0)
        return cls(weights.model.eval(), task, tokenizer)

    def logits(self, examples: Sequence[Example], watch: Watch | None = None) -> Iterator[Floats]:
        """Yield each example's logits. A tagger has a row for each word, or NaNs if it is blank."""
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            yield from self._logits(examples[start : start + _EXAMPLES_AT_ONCE], watch)

    def predict(self, examples: Sequence[Example], watch: Watch | None = None) -> list[Any]:
        return list(map(self.rules.decide, self.logits(examples, watch)))

    @torch.no_grad()
    def _logits(self, examples: Sequence[Example], watch: Watch | None) -> list[Floats]:
        rows = sorted(self.encoder.encode(examples), key=lambda row: -len(row.ids))
        per_word, width = self.rules.takes_words, len(self.rules.labels)
        shapes = ((len(x.texts), width) if per_word else (width,) for x in examples)
        found: list[Floats] = [np.full(shape, np.nan) for shape in shapes]
        start = 0
        while start < len(rows):
            part = rows[start : start + max(1, _TOKENS_AT_ONCE // len(rows[start].ids))]
            start += len(part)
            batch = {name: x.to(self.model.device) for name, x in self._collate(part).items()}
            logits = label_logits(self.model, batch)
            if watch:
                watch(batch, logits)
            for row, own in zip(part, logits.cpu().numpy(), strict=True):
                if per_word:
                    found[row.example][list(row.words)] = own[list(row.words.values())]
                else:
                    found[row.example][:] = own
        return found
