"""One call of `sample`: on a prompt, on a template's fields, or on a table of either."""

from typing import Any

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._generate.loaded import LoadedModel, encodable, using
from corpusmill._generate.prompts import template_fields, written_field
from corpusmill._generate.settings import SampleOptions
from corpusmill._generate.tables import sample_table


def sample(name: str, prompt: str, options: SampleOptions, console: Console) -> dict[str, Any]:
    """Return what `sample --json` prints."""
    records, prompt = options.records, encodable(prompt)
    records.check()
    if prompt and (records.field or records.input):
        raise CorpusmillError("--field and --input take the place of a PROMPT. Leave that out.")
    with using(name, options.writing, console) as model:
        if records.input:
            result = sample_table(model, options, console)
        elif records.field:
            result = _write_field(model, tuple(map(encodable, records.field)), console)
        elif model.is_fine_tuned:
            result = model.labeller.label_prompt(prompt)
        elif not model.is_causal:
            result = model.mask_filler.fill(prompt)
        else:
            result = _write(model, prompt, console)
        return result | {"step": model.weights.step}


def _write(model: LoadedModel, text: str, console: Console) -> dict[str, Any]:
    if model.template and not model.chat:
        console.say(f"The model knows the template {model.template.text}, which --field fills in.")
    prompt = model.prompt_for(text)
    if prompt.cut:
        console.warn(prompt.cut)
    model.seed()
    return {"text": model.writer.write([prompt])[0].text}


def _write_field(model: LoadedModel, given: tuple[str, ...], console: Console) -> dict[str, Any]:
    if not model.template:
        raise CorpusmillError(
            f"{model.source.described} keeps no --template, so it has no fields. Give a PROMPT. "
            "An older run gets its template when its training command is run again."
        )
    values = template_fields(model.template, given)
    field = written_field(model.template, list(values))
    prompt = model.prompter.filling(model.template, values, field)
    if prompt.cut:
        console.warn(prompt.cut)
    model.seed()
    (draft,) = model.writer.write([prompt])
    if not draft.has_stopped:
        console.say(f"The model had not ended {field} after {prompt.limit:,} tokens (--tokens).")
    return {"text": draft.text.strip(), "field": field}
