"""Sheets of questions: telling them from examples of a style, and the recipe that learns them.

A style is judged on examples that the model has not seen, so some are held out and the lowest
validation loss is kept. No answer on a sheet follows from the others. There each row is trained on,
in many small steps, until the model gives the answers back. docs/recipes.md states the rule.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from corpusmill._model import configs
from corpusmill._run.corpora import Corpora, space_ids
from corpusmill._run.recipe import Recipe, SheetSpec, ValidationSpec
from corpusmill._shape.template import parse
from corpusmill._store.documents import Documents
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._train.settings import TrainOptions

_MOST_RECORDS = 1000
# These are medians, in characters, since some languages take three times the tokens of others.
_LONGEST_PROMPT, _LONGEST_ANSWER, _LONGEST_ANSWER_TO_A_QUESTION = 300, 400, 1000
_QUESTION_MARKS = frozenset("?\N{FULLWIDTH QUESTION MARK}\N{ARABIC QUESTION MARK}")
_LONGEST_LABEL, _RECORDS_PER_LABEL = 30, 8
_MOST_MEAN_TOKENS = 4096  # Longer records are not worth reading to find that they are no sheet.
_PASSES_OF_A_STYLE = 4  # Whoever asks for more, and holds nothing out, wants the answers.

_MOST_PASSES, _LEAST_STEPS = 100, 600  # The run usually ends far sooner.
_RECORDS_PER_STEP, _MOST_TOKENS_PER_STEP = 6, 256
_FRAME, _ROUND_LENGTH = 2, 16  # A row may add a BOS and an EOS to a record.
_WARMUP_STEPS = 10


class _Record(NamedTuple):
    prompt: str
    answer: str
    turns: int  # So many stretches of it are trained on.


def _records(corpus: Documents, texts: TokenTexts) -> Iterator[_Record]:
    for table in corpus.tables(_MOST_RECORDS):
        for index, ids in enumerate(corpus.gather(table.starts, table.lengths)):
            marks = table.marks_of(index)
            is_trained = (marks["weight"] != 0).repeat(marks["length"])
            start = int(is_trained.argmax()) if is_trained.any() else len(ids)
            prompt, answer = (
                "".join(texts.texts(part.tolist())) for part in (ids[:start], ids[is_trained])
            )
            yield _Record(prompt, answer, int((is_trained[1:] & ~is_trained[:-1]).sum()))


def _own_parts(texts: list[str]) -> list[str]:
    """Leave out what a template puts before and after them all."""
    before = len(os.path.commonprefix(texts))
    after = len(os.path.commonprefix([text[before:][::-1] for text in texts]))
    return [text[before : len(text) - after] for text in texts]


def _contradictions(records: list[_Record]) -> int:
    """Count the records that no model can get right, as their prompt has a commoner answer."""
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        answers[record.prompt][record.answer] += 1
    return len(records) - sum(max(counts.values()) for counts in answers.values())


def _read(corpora: Corpora) -> list[_Record]:
    texts = TokenTexts(corpora.load_tokenizer())
    return [record for corpus in corpora.members for record in _records(corpus, texts)]


def _templates(corpora: Corpora) -> list[str]:
    return [text for corpus in corpora.members if (text := corpus.manifest.shaping.get("template"))]


def has_prompts(corpora: Corpora) -> bool:
    return all(corpus.holds["examples"] for corpus in corpora.members)


def why_no_sheet(corpora: Corpora) -> str | None:
    """Say what makes these examples of a style, or return None for questions and their answers."""
    count = sum(map(len, corpora.members))
    if count > _MOST_RECORDS:
        return f"there are more than {_MOST_RECORDS:,}"
    if corpora.tokens > count * _MOST_MEAN_TOKENS:
        return "they are long"
    records = _read(corpora)
    if 2 * sum(record.turns == 1 for record in records) <= count:
        return "most are not one prompt with one answer"
    prompts = [record.prompt for record in records]
    if median(map(len, _own_parts(prompts))) > _LONGEST_PROMPT:
        return f"most prompts have over {_LONGEST_PROMPT} characters"
    # The mark that ends every question would pass for a part of the template.
    before = len(os.path.commonprefix(prompts))
    questions = sum(not _QUESTION_MARKS.isdisjoint(prompt[before:]) for prompt in prompts)
    are_questions = 2 * questions > count
    if not are_questions and any(len(set(parse(text)[1])) > 2 for text in _templates(corpora)):
        return "the template has more than two fields"
    longest = _LONGEST_ANSWER_TO_A_QUESTION if are_questions else _LONGEST_ANSWER
    answers = [record.answer for record in records]
    length = median(map(len, _own_parts(answers)))
    if length > longest:
        return f"most answers have over {longest:,} characters"
    if length <= _LONGEST_LABEL and count >= _RECORDS_PER_LABEL * len(set(answers)):
        return "many prompts share a few short answers"
    if 2 * _contradictions(records) >= count:
        return "the same prompts come with different answers"
    return None


def is_sheet(corpora: Corpora, options: TrainOptions, objective: str) -> bool:
    """Tell whether a new run is to learn the answers, going by its options and else by its data."""
    if objective != "causal" or options.recipe.recipe == "classic" or not has_prompts(corpora):
        return False
    if "validation_fraction" in options.given:
        if options.rows.validation_fraction:
            return False
        if (options.call.epochs or 0) > _PASSES_OF_A_STYLE:
            return True
    return why_no_sheet(corpora) is None


def sheet_of(corpora: Corpora, context: int) -> SheetSpec:
    count = sum(map(len, corpora.members))
    contradictions = _contradictions(_read(corpora)) if count <= _MOST_RECORDS else 0
    spaces = space_ids(corpora.load_tokenizer()) if _templates(corpora) else []
    return SheetSpec(records=count, contradictions=contradictions, context=context, spaces=spaces)


def row_lengths(corpus: Documents) -> Iterator[int]:
    """Yield, for each record, the length of a row that is sure to hold it."""
    for table in corpus.tables(_MOST_RECORDS):
        yield from (table.lengths + _FRAME).tolist()


def for_sheet(recipe: Recipe, corpora: Corpora, options: TrainOptions, ranks: int) -> Recipe:
    """Change the defaults of a new recipe. Short rows give many updates for little arithmetic."""
    data, model, sheet = recipe.data, recipe.model, sheet_of(corpora, recipe.data.seq_len)
    tokens_per_step = min(_MOST_TOKENS_PER_STEP, _RECORDS_PER_STEP * corpora.tokens / sheet.records)
    needed = max(length for corpus in corpora.members for length in row_lengths(corpus))
    is_packed = (options.rows.packing or data.packing) != "none"
    wanted = max(needed, tokens_per_step * is_packed)
    seq_len = options.seq_len or min(
        data.seq_len, _ROUND_LENGTH * math.ceil(wanted / _ROUND_LENGTH)
    )
    filled = seq_len if is_packed else corpora.tokens / sheet.records
    if model.dropout is None:  # Dropout is there to keep a model from learning by heart.
        config = configs.config_from_dict(model.config)
        configs.set_dropout(config, 0.0)
        model = replace(model, config=configs.config_to_dict(config))
    return replace(
        recipe,
        model=model,
        data=replace(
            data,
            seq_len=seq_len,
            batch_size=max(ranks, round(tokens_per_step / filled)),
            useful_passes=_MOST_PASSES,
        ),
        schedule=replace(recipe.schedule, warmup_steps=_WARMUP_STEPS),
        validation=ValidationSpec(sheet=sheet),
    )


def most_steps(recipe: Recipe, rows: int) -> int:
    """Return the length of a run that is given none, should it never know its answers."""
    return max(_LEAST_STEPS, math.ceil(_MOST_PASSES * rows / recipe.data.batch_size))
