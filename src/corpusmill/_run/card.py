"""The model card. It has a run's real settings and figures, and none of the machine's paths."""

import json
import os
import re
from typing import Any

import yaml

from corpusmill._base.console import printable
from corpusmill._base.redaction import redacted
from corpusmill._base.units import format_duration, plural
from corpusmill._model.configs import config_from_dict
from corpusmill._model.families import family_of
from corpusmill._model.heads import pipeline_task
from corpusmill._read.fields import match
from corpusmill._run.folder import PromptTemplate, RunState
from corpusmill._run.metrics import (
    INITIAL,
    Line,
    is_extra,
    last_lines,
    seconds_trained,
    title_of,
    tokens_trained,
)
from corpusmill._run.recipe import Embed, Init, Recipe, Task, Transfer, public_name
from corpusmill._run.results import Result, caveats_of, told_apart
from corpusmill._shape.template import parse
from corpusmill._store.manifest import describe_sample

_EXAMPLES = {
    "fill-mask": 'f"Some text with a {model.tokenizer.mask_token}."',
    "text-generation": '"Some text"',
    "text-classification": '"Some text", truncation=True',
    "token-classification": '"The words of a sentence .".split(), is_split_into_words=True',
}
_TWO_TEXTS = '{"text": "Some text", "text_pair": "Another"}, truncation=True'
_CHAT = '[{"role": "user", "content": "Hello!"}]'
_EMBEDDING = """from sentence_transformers import SentenceTransformer

model = SentenceTransformer({})
passages = model.encode_document(["Some text", "Another"])
model.similarity(model.encode_query(["A question"]), passages)"""
_KINDS = {
    "fill-mask": "A masked language model, {}",
    "text-generation": "A causal language model, {}",
    "text-classification": "A text classifier, fine-tuned",
    "token-classification": "A tagger, fine-tuned",
    "sentence-similarity": "An embedding model for search, fine-tuned",
}
_OF_THE_SOURCE = (
    "\nThe model that it started from has trained on other text, and may have seen any test set."
)
# In a sentence these are set as code: what is quoted so, flags, and what would become a link.
_CODE_IN_TEXT = re.compile(r"(`[^`]+`|(?<![\w-])--[a-z][a-z-]*|\S*(?:://|www\.|@)\S*)")


def model_card(
    repo: str, title: str, state: RunState, step: int, lines: list[Line], results: list[Result]
) -> str:
    """Write the README.md for the model of this step. `lines` are the metrics up to there."""
    recipe = state.recipe
    assert recipe
    config = config_from_dict(recipe.model.config)
    task = pipeline_task(config, recipe.objective.head)
    metadata: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": task,
        "tags": ["corpusmill"],
    }
    code = _EMBEDDING.format(json.dumps(repo, ensure_ascii=False))
    if isinstance(recipe.objective, Embed):
        metadata["library_name"] = "sentence-transformers"
        metadata["tags"] += ["sentence-transformers", "feature-extraction"]
    else:
        code = f"{_loading(repo, task, config)}\nmodel({_example(state, task)})"
    metadata |= inherited_metadata(recipe)
    inherited = _OF_THE_SOURCE if isinstance(recipe.start.origin, Init | Transfer) else ""
    last = last_lines(lines)
    facts = _settings(state, step, lines) | _scores(last, recipe)
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    kind = _KINDS[task].format("trained further" if recipe.start.init else "pretrained")
    template = state.corpus.template if state.corpus else None
    is_best = state.finished and state.finished.step == step
    is_finished = step == state.steps or is_best
    unfinished = "" if is_finished else " **This is a checkpoint of an unfinished run.**"
    if is_best and not step:
        unfinished = " **Training made it worse, so these are the weights that it began with.**"
    measures = "the figures above" if results or any(map(is_extra, last)) else "its loss"
    card = f"""---
{yaml.safe_dump(metadata, sort_keys=False)}---

# {_plain(title)}

{kind} with corpusmill.{unfinished}

```python
{code}
```
{_template(template) if template else ""}{_evaluation(results, step, state.steps)}
## Training

| | |
| --- | --- |
{table}

![The loss during training](loss.svg)

## Limits

It has been measured only by {measures}. It reflects its training text, with that text's errors and
biases, and may repeat passages from it.{inherited}
"""
    return printable(card)


def inherited_metadata(recipe: Recipe) -> dict[str, str]:
    """Return the source's licence, and the nearest model on the Hub that the run goes back to."""
    origin = recipe.start.origin
    if not isinstance(origin, Init | Transfer):
        return {}
    metadata = dict(origin.license)
    base_model = origin.ancestor if os.path.isabs(origin.source) else origin.source
    if base_model and not os.path.isabs(base_model):
        metadata["base_model"] = base_model
        # Merged adapters are a whole model. The Hub has no word for one with a part of another.
        if isinstance(origin, Init) and base_model == origin.source:
            metadata["base_model_relation"] = "finetune"
    return metadata


def adapter_card(recipe: Recipe, is_causal: bool) -> str:
    """Write the README.md of adapter/. It has no figures, so it holds for every step."""
    metadata: dict[str, Any] = {"library_name": "peft", "tags": ["corpusmill", "lora"]}
    metadata |= inherited_metadata(recipe)
    # An adapter fits only the very model that it was trained on.
    if metadata.pop("base_model_relation", None):
        metadata["base_model_relation"] = "adapter"
    else:
        metadata.pop("base_model", None)
    loader = "AutoPeftModelForCausalLM" if is_causal else "AutoPeftModel"
    return printable(
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n"
        f"LoRA adapters for {_code(public_name(recipe.start.init or ''))}, trained with "
        f"corpusmill. `peft.{loader}.from_pretrained` loads this folder.\n"
    )


def _loading(repo: str, task: str, config: Any) -> str:
    """AutoTokenizer rebuilds the tokenizers of some architectures, but of none of our families."""
    name = json.dumps(repo, ensure_ascii=False)
    if not family_of(config).is_generic:
        return f'from transformers import pipeline\n\nmodel = pipeline("{task}", model={name})'
    return (
        "from transformers import PreTrainedTokenizerFast, pipeline\n\n"
        "# For this architecture, AutoTokenizer may give other ids than it was trained on.\n"
        f"tokenizer = PreTrainedTokenizerFast.from_pretrained({name})\n"
        f'model = pipeline("{task}", model={name}, tokenizer=tokenizer)'
    )


def _example(state: RunState, task: str) -> str:
    """Return the arguments of a call of the pipeline, in the form that the model was trained on."""
    recipe, corpus = state.recipe, state.corpus
    assert recipe
    if isinstance(recipe.objective, Task) and len(recipe.objective.text_keys) == 2:
        return _TWO_TEXTS
    if task != "text-generation" or not corpus:
        return _EXAMPLES[task]
    if corpus.has_chats or not corpus.template:
        return _CHAT if corpus.has_chats else _EXAMPLES[task]
    texts, keys = parse(corpus.template.text)
    trained = (n for n, key in enumerate(keys) if match(corpus.template.train_on, key))
    count = next(trained, len(keys) - 1)
    pairs = zip(texts[:count], keys, strict=False)
    # In training, a space before a field was mostly part of its first token.
    last = texts[count] if corpus.template.has_lone_space else texts[count].removesuffix(" ")
    prompt = "".join(f"{text}Some {key}" for text, key in pairs) + last
    return f"{prompt or 'Some text'!r}, return_full_text=False"


def _template(template: PromptTemplate) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", template.text))])
    fields = ", ".join(map(_code, template.train_on)) or "all of it"
    return (
        f"\n## Template\n\nIts documents had this form, with the loss on {fields}. "
        f"`corpusmill sample --field NAME=TEXT` fills it in.\n\n"
        f"{fence}text\n{template.text}\n{fence}\n"
    )


def _evaluation(results: list[Result], step: int, steps: int) -> str:
    """List what `eval` or `finetune` has measured, and say so where that was of other weights."""
    if not results:
        return ""
    rows = ["| Data | Measure | Score | Baseline |", "| --- | --- | --- | --- |"]
    names = told_apart([_file_name(result.data) for result in results])
    for name, result in zip(names, results, strict=True):
        data = f"{name}, {result.amount}"
        if (result.step, result.steps) != (step, steps):
            data += f"; measured at step {result.step:,} of {result.steps:,}"
        for score in result.scores:
            rows.append(f"| {data} | {score.metric} | {score.with_error()} | {score.baseline()} |")
    note = "± is one standard error."
    if any("pseudo" in score.metric for result in results for score in result.scores):
        note += " Pseudo bits per byte are not comparable with a causal model's bits per byte."
    return "\n".join(["\n## Evaluation\n", *rows, f"\n{note}\n"]) + _caveats(names, results)


def _caveats(names: list[str], results: list[Result]) -> str:
    items = [f"- {files}: {_sentence(caveat)}\n" for files, caveat in caveats_of(names, results)]
    return "".join(["\nBear in mind:\n\n", *items]) if items else ""


def _settings(state: RunState, step: int, lines: list[Line]) -> dict[str, str]:
    recipe, corpus, execution = state.recipe, state.corpus, state.execution
    assert recipe
    assert corpus
    assert execution
    fingerprints = (
        f"`{entry.fingerprint}` ({entry.weight:.1%})" if entry.weight else f"`{entry.fingerprint}`"
        for entry in recipe.data.corpora
    )
    added = (f"then `{addition.fingerprint}`" for addition in state.additions)
    hardware = f"{execution.device}, {execution.precision}"
    if execution.parallel:
        hardware += f", {execution.parallel} over {execution.ranks} ranks"
    if execution.machine:
        hardware += f" ({execution.machine})"
    facts = {
        "Architecture": f"{recipe.model.config['model_type']}, {state.parameters:,} parameters",
        **recipe.start.facts(_code),
        **recipe.objective.facts(_code),
        "Tokenizer": f"{corpus.tokenizer.kind}, {corpus.tokenizer.vocab_size:,} tokens",
        "Sources": ", ".join(map(_file_name, corpus.sources)),
        "Corpus": f"{corpus.documents:,} documents, {corpus.tokens:,} tokens",
        "Sample": "; ".join(describe_sample(x.share, x.unsampled) for x in corpus.samples),
        "Corpus fingerprint": ", ".join([*fingerprints, *added]),
        "Curation": "; ".join(each.describe(_code, _plain) for each in corpus.curation),
        "Steps": f"{step:,} of {state.steps:,}",
        "Tokens seen": f"{tokens_trained(lines[-1], recipe):,}" if lines else "",
        "Time": f"{format_duration(seconds_trained(lines, recipe))} of steps" if lines else "",
        "Batch": f"{recipe.data.batch_size:,} rows of {recipe.data.seq_len:,} tokens",
        "Packing": recipe.data.packing,
        "Optimizer": recipe.optimizer.describe(),
        "Learning rate": state.scheduler.describe(),
        "Seed": str(recipe.seed),
        "Hardware": hardware,
    }
    if isinstance(task := recipe.objective, Task):
        del facts["Corpus"], facts["Corpus fingerprint"], facts["Packing"]
        rows = "pairs of texts" if isinstance(task, Embed) else "rows"
        facts["Batch"] = f"{recipe.data.batch_size:,} {rows} of up to {task.max_length:,} tokens"
        epochs = "" if state.budget else f", in {plural(task.epochs, 'epoch')}"
        facts["Examples"] = f"{corpus.documents:,}{epochs}"
    return {name: value for name, value in facts.items() if value}


def _scores(last: dict[str, Line], recipe: Recipe) -> dict[str, str]:
    """Give the last value of each loss and extra metric."""
    scores = {}
    for name in ("loss", "val_loss", *filter(is_extra, last)):
        line = last.get(name)
        if line is None or line[name] is None:
            continue
        text = f"{line[name]:.4f} at step {0 if name.startswith(INITIAL) else line['step']:,}"
        if name == "val_loss" and recipe.objective.head == "language":
            text += f", on rows of the {recipe.validation.fraction:.2%} of documents held out"
        scores[_plain(title_of(name).capitalize())] = text
    return scores


def _file_name(name: str) -> str:
    """A stored name may be all that followed a URL's last slash: its query, or the end of that."""
    name = re.sub(r"\?(?!\.\w+$).*", "", name, flags=re.DOTALL)
    is_secret = re.search(r"&[\w.-]+=|(=|%3D)$|:.*@", name, re.IGNORECASE)
    return "a URL" if is_secret or not name else _code(name)


def _sentence(text: str) -> str:
    """Escape all that Markdown or HTML would act on, so that the text reads as it was written."""
    parts = _CODE_IN_TEXT.split(" ".join(redacted(text).split()))
    return "".join(
        _code(part.strip("`")) if index % 2 else re.sub(r"[][\\`*_<>|~&$]", r"\\\g<0>", part)
        for index, part in enumerate(parts)
    )


def _code(text: str) -> str:
    """Put a user's text into a table's cell, where it can be neither Markdown nor HTML."""
    return "`" + re.sub(r"[`|]", "_", " ".join(text.split())) + "`"


def _plain(text: str) -> str:
    return re.sub(r"[^\w .,-]", "_", text)
