"""The model card. It has a run's real settings and figures, and none of the machine's paths."""

import os
import re

import yaml

from corpusmill._train.metrics import Line, is_extra, last_lines, title_of
from corpusmill._train.objectives import objective_of
from corpusmill._train.optimizers import MAX_GRAD_NORM, optimizer_of
from corpusmill._train.run import RunState
from corpusmill._train.schedules import schedule_of
from corpusmill._train.settings import PublishSettings


def model_card(
    repo: str, state: RunState, step: int, lines: list[Line], settings: PublishSettings
) -> str:
    """Write the README.md for the model of this step. `lines` are the metrics up to there."""
    assert state.recipe
    is_masked = state.recipe.row_objective == "mlm"
    task = "fill-mask" if is_masked else "text-generation"
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": task,
        "language": settings.language,
        "license": settings.license,
        "tags": ["corpusmill"],
    }
    last = last_lines(lines)
    facts = _settings(state, step) | _scores(last, state.recipe.validation_fraction)
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    prompt = 'f"Some text with a {model.tokenizer.mask_token}."' if is_masked else '"Some text"'
    unfinished = "" if step == state.steps else " **This is a checkpoint of an unfinished run.**"
    measures = "the figures above" if any(map(is_extra, last)) else "its loss"
    return f"""---
{yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)}---

# {repo.rpartition("/")[2]}

A {"masked" if is_masked else "causal"} language model, pretrained with corpusmill.{unfinished}

```python
from transformers import pipeline

model = pipeline("{task}", model="{repo}")
model({prompt})
```

## Training

| | |
| --- | --- |
{table}

![The loss during training](loss.svg)

## Limits

It has been measured only by {measures}. It reflects its training text, with that text's errors and
biases, and may repeat passages from it.
"""


def _settings(state: RunState, step: int) -> dict[str, str]:
    recipe, corpus, execution = state.recipe, state.corpus, state.execution
    assert recipe
    assert corpus
    assert execution
    fingerprints = (
        f"`{entry.fingerprint}` ({entry.weight:.1%})" if entry.weight else f"`{entry.fingerprint}`"
        for entry in recipe.corpora
    )
    clipping = f"gradient norm clipped at {MAX_GRAD_NORM:g}"
    hardware = f"{execution.device}, {execution.precision}"
    if execution.parallel:
        hardware += f", {execution.parallel} over {execution.ranks} ranks"
    return {
        "Architecture": f"{recipe.config['model_type']}, {state.parameters:,} parameters",
        "Started from": _public_name(recipe.init) if recipe.init else "fresh weights",
        "Objective": objective_of(recipe).describe(),
        "Tokenizer": f"{corpus.tokenizer.kind}, {corpus.tokenizer.vocab_size:,} tokens",
        "Corpus": f"{corpus.documents:,} documents, {corpus.tokens:,} tokens",
        "Corpus fingerprint": ", ".join(fingerprints),
        "Steps": f"{step:,} of {state.steps:,}",
        "Batch": f"{recipe.batch_size:,} rows of {recipe.seq_len:,} tokens",
        "Packing": recipe.packing,
        "Optimizer": f"{optimizer_of(recipe).describe()}, {clipping}",
        "Learning rate": schedule_of(recipe).describe(),
        "Seed": str(recipe.seed),
        "Hardware": hardware,
    }


def _scores(last: dict[str, Line], validation_fraction: float) -> dict[str, str]:
    """Give the last value of each loss and extra metric."""
    scores = {}
    for name in ("loss", "val_loss", *filter(is_extra, last)):
        line = last.get(name)
        if line is None or line[name] is None:
            continue
        text = f"{line[name]:.4f} at step {line['step']:,}"
        if name == "val_loss":
            text += f", on rows of the {validation_fraction:.2%} of documents held out"
        scores[title_of(name).capitalize()] = text
    return scores


def _public_name(name: str) -> str:
    """Give a Hub name in full, and of a path only the last part."""
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not os.path.exists(name)
    if not is_hub_name:
        name = os.path.basename(name.rstrip("/"))
    return "`" + re.sub(r"[`|\s]", "_", name) + "`"
