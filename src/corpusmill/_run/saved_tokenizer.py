"""The tokenizer beside a saved model, set up so that other tools give the model what it expects."""

from pathlib import Path
from typing import Any

import msgspec
import tokenizers
import transformers

from corpusmill._base.console import Console
from corpusmill._model.families import family_of
from corpusmill._run.recipe import Embed, Recipe, Task
from corpusmill._shape.chat import ChatTemplate
from corpusmill._shape.chat_templates import templates_in, token_names
from corpusmill._shape.context import Markers
from corpusmill._tokenize.hard_strings import hard_strings
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary


def chat_template_of(tokenizer: Tokenizer) -> ChatTemplate | None:
    source = templates_in(tokenizer.config).get("default")
    if not source:
        return None
    markers = Markers(msgspec.json.decode(tokenizer.json)["added_tokens"])
    return ChatTemplate(source, token_names(tokenizer.config), markers)


def chat_stop_ids(chat: ChatTemplate, tokenizer: Tokenizer) -> list[int]:
    """Return the ids that end an answer: the template's end of a turn, and EOS."""
    end_of_turn = vocabulary(msgspec.json.decode(tokenizer.json)).get(chat.end_marker or "")
    return list(dict.fromkeys(id for id in (end_of_turn, tokenizer.info.eos) if id is not None))


def tokenizer_for_users(tokenizer: Tokenizer, config: Any, recipe: Recipe) -> Tokenizer:
    """Return the tokenizer as it is saved beside the model."""
    family = family_of(config)
    if isinstance(recipe.objective, Task):
        settings = task_tokenizer_config(tokenizer, config, recipe.objective)
    else:
        if not family.is_masked:
            tokenizer = tokenizer.for_prompts()
        elif family.has_two_separators:
            tokenizer = _with_two_separators(tokenizer)
        settings = tokenizer.config | {"model_max_length": recipe.max_length}
        has_types = family.is_masked and getattr(config, "type_vocab_size", 0) > 1
        if has_types and family.takes_token_types:
            settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return Tokenizer(tokenizer.info, tokenizer.json, settings)


def save_tokenizer(
    folder: Path, config: Any, tokenizer: Tokenizer, recipe: Recipe, console: Console
) -> None:
    tokenizer = tokenizer_for_users(tokenizer, config, recipe)
    tokenizer.save(folder)
    # For some architectures AutoTokenizer ignores the class that the files name.
    if family_of(config).is_generic and not _auto_tokenizer_agrees(folder, tokenizer):
        console.warn(
            f"for a {config.model_type}, AutoTokenizer rebuilds the tokenizer and gives other ids "
            "than the model was trained on. Load it with PreTrainedTokenizerFast, as its card does."
        )


def _with_two_separators(tokenizer: Tokenizer) -> Tokenizer:
    """Put two separators between the texts of a pair, as RoBERTa does."""
    info, backend = tokenizer.info, tokenizers.Tokenizer.from_buffer(tokenizer.json)
    if (
        len(info.prefix) != 1
        or len(info.suffix) != 1
        or backend.num_special_tokens_to_add(True) != 3
    ):
        return tokenizer
    ids = {str(backend.id_to_token(id)): id for id in (*info.prefix, *info.suffix)}
    first, separator = map(backend.id_to_token, (*info.prefix, *info.suffix))
    single = [first, "$A", separator]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single, [*single, separator, "$B", separator], list(ids.items())
    )
    return Tokenizer(info, backend.to_str().encode(), tokenizer.config)


def takes_type_ids(config: Any, task: Task) -> bool:
    """Tell whether the model is told which of two texts each token is in, as BERT is."""
    is_pair = len(task.text_keys) == 2 and not isinstance(task, Embed)
    return is_pair and getattr(config, "type_vocab_size", 0) > 1


def task_tokenizer_config(tokenizer: Tokenizer, config: Any, task: Task) -> dict[str, Any]:
    """Return the settings under which a pipeline gives a model the ids that it was tuned on."""
    inputs = ["input_ids", "attention_mask"]
    if takes_type_ids(config, task):
        inputs.append("token_type_ids")
    padding = {"pad_token": tokenizer.config.get("eos_token")}
    fixed = {"model_input_names": inputs, "split_special_tokens": True}
    return padding | tokenizer.config | fixed | {"model_max_length": task.max_length}


def _auto_tokenizer_agrees(folder: Path, tokenizer: Tokenizer) -> bool:
    texts = [text.decode() for text in hard_strings(())]
    expected = tokenizers.Tokenizer.from_buffer(tokenizer.json).encode_batch(texts)
    try:
        auto = transformers.AutoTokenizer.from_pretrained(folder)
    except Exception:  # A model's own class may fail in any way on a tokenizer of another kind.
        return False
    ids = auto(texts, split_special_tokens=False)["input_ids"]
    return bool(ids == [encoding.ids for encoding in expected])
