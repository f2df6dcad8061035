"""The model card: a run's real settings and figures, and none of the machine's paths."""

import os
import re
from typing import Any

import yaml

from corpusmill._train.metrics import Line
from corpusmill._train.recipe import DECAY
from corpusmill._train.run import RunState
from corpusmill._train.settings import PublishSettings


def _name(name: str) -> str:
    """A Hub name stays. Of a path only the last part is told."""
    is_hub = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not os.path.exists(name)
    return (
        "`" + re.sub(r"[`|\s]", "_", name if is_hub else os.path.basename(name.rstrip("/"))) + "`"
    )


def model_card(
    repo: str, record: RunState, step: int, lines: list[Line], settings: PublishSettings
) -> str:
    recipe, corpus, choices = record.recipe, record.corpus, record.choices
    assert recipe
    assert corpus
    assert choices
    is_masked = recipe.objective == "mlm"
    task = "fill-mask" if is_masked else "text-generation"
    head: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": task}
    head |= {"language": settings.language, "license": settings.license, "tags": ["corpusmill"]}
    validated = next((line for line in reversed(lines) if "val_loss" in line), None)
    masking = f"{recipe.mask_probability:.0%} of tokens"
    masking += ", in whole words" * recipe.whole_word_masking
    objectives = {"mlm": f"masked, {masking}", "causal": "next token", "fim": "fill-in-the-middle"}
    parts = (
        f"`{p.fingerprint}`" + (f" ({p.weight:.1%})" if p.weight else "") for p in recipe.mixture
    )
    facts = {
        "Architecture": f"{recipe.config['model_type']}, {record.parameters:,} parameters",
        "Started from": _name(recipe.init) if recipe.init else "fresh weights",
        "Objective": objectives[recipe.objective],
        "Tokenizer": f"{corpus.tokenizer.kind}, {corpus.tokenizer.vocab_size:,} tokens",
        "Corpus": f"{corpus.documents:,} documents, {corpus.tokens:,} tokens",
        "Corpus fingerprint": ", ".join(parts) or f"`{recipe.fingerprint}`",
        "Steps": f"{step:,} of {record.steps:,}",
        "Batch": f"{recipe.batch_size:,} rows of {recipe.seq_len:,} tokens",
        "Packing": recipe.packing,
        "Optimizer": f"AdamW, weight decay {recipe.weight_decay:g}, gradient norm clipped at 1",
        "Learning rate": f"{recipe.lr:g}; warm-up over {recipe.warmup_steps:,} steps, "
        f"linear decay over the last {DECAY:.0%}",
        "Seed": recipe.seed,
        "Hardware": f"{choices.device}, {choices.precision}"
        + (f", {choices.parallel} over {choices.ranks} ranks" if choices.parallel else ""),
        "Training loss": lines and f"{lines[-1]['loss']:.4f} at step {lines[-1]['step']:,}",
        "Validation loss": validated
        and f"{validated['val_loss']:.4f} at step {validated['step']:,}, on rows of the "
        f"{recipe.validation_fraction:.2%} of documents held out",
    }
    table = "\n".join(f"| {k} | {v} |" for k, v in facts.items() if v not in (None, []))
    prompt = 'f"Some text with a {model.tokenizer.mask_token}."' if is_masked else '"Some text"'
    state = "" if step == record.steps else " **This is a checkpoint of an unfinished run.**"
    return f"""---
{yaml.safe_dump({key: value for key, value in head.items() if value}, sort_keys=False)}---

# {repo.rpartition("/")[2]}

A {"masked" if is_masked else "causal"} language model, pretrained with corpusmill.{state}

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

It has been measured only by its loss. It reflects its training text, with that text's errors and
biases, and may repeat passages from it.
"""
