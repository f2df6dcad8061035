"""A run's model as others use it: writing it as a Hugging Face folder."""

import hashlib
import json
import math
import shutil
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from corpusmill._base.console import Console
from corpusmill._base.files import rename, retry, temporary_name
from corpusmill._model.families import family_of
from corpusmill._model.kernels.switching import use_kernels
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.shards import Shard, move_model, named_shards
from corpusmill._shape.chat import ChatTemplate
from corpusmill._shape.chat_templates import templates_in, token_names
from corpusmill._shape.context import Markers
from corpusmill._tokenize.hard_strings import hard_strings
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary
from corpusmill._train import accelerators
from corpusmill._train.recipe import Recipe, Task
from corpusmill._train.run import FinishedModel, Run, RunState

FILE_SIZE = 1 << 30  # Rank 0 collects about this many bytes of a sharded model at a time.


def has_finished_model(run: Run, state: RunState) -> bool:
    """Return whether model/ is undamaged, and is the end of the run at its present length."""
    if state.finished is None or state.finished.steps != state.steps:
        return False
    return all(
        (run.model / name).is_file() and _checksum(run.model / name) == checksum
        for name, checksum in state.finished.files.items()
    )


def save_finished_model(
    run: Run,
    state: RunState,
    model: Any,
    tokenizer: Tokenizer,
    ranks: Ranks,
    console: Console,
    best_step: int = 0,
) -> None:
    """Replace model/ by renaming, and note its checksums in the run's state."""
    new, old = temporary_name(run.model), temporary_name(run.model)

    def commit() -> None:
        files = {path.name: _checksum(path) for path in sorted(new.iterdir())}
        if run.model.exists():
            rename(run.model, old)
        rename(new, run.model)
        state.finished = FinishedModel(state.steps, files, best_step)
        run.write_state(state)

    try:
        write_model(new, state, model, tokenizer, ranks, console)
        ranks.on_rank0(commit)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)


def _checksum(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return retry(read)


def write_model(
    folder: Path, state: RunState, model: Any, tokenizer: Tokenizer, ranks: Ranks, console: Console
) -> None:
    """Write the weights, configuration and tokenizer. All ranks call this, and rank 0 writes."""
    family, recipe = family_of(model.config), state.recipe
    assert recipe
    chat = chat_template_of(tokenizer) if state.corpus and state.corpus.has_chats else None
    if chat and not family.is_masked:
        model.generation_config.eos_token_id = chat_stop_ids(chat, tokenizer)
    use_kernels(model, ())
    if not recipe.task:
        family.prepare_for_saving(model, recipe.init_type)
    if accelerators.needs_static_shapes(model.device):
        move_model(model, torch.device("cpu"))
    if any(shard.spec for _, shard in named_shards(model)):
        _save_sharded(folder, model, ranks)
    else:
        ranks.on_rank0(lambda: model.save_pretrained(folder))
    ranks.on_rank0(lambda: _save_tokenizer(folder, model.config, tokenizer, recipe, console))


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


def _save_tokenizer(
    folder: Path, config: Any, tokenizer: Tokenizer, recipe: Recipe, console: Console
) -> None:
    family = family_of(config)
    if recipe.task:
        settings = task_tokenizer_config(tokenizer, config, recipe.task)
    else:
        if not family.is_masked:
            tokenizer = tokenizer.for_prompts()
        settings = tokenizer.config | {"model_max_length": recipe.seq_len}
    Tokenizer(tokenizer.info, tokenizer.json, settings).save(folder)
    if family.is_generic and not recipe.task and not _auto_tokenizer_agrees(folder, tokenizer):
        console.warn(
            f"for a {config.model_type}, AutoTokenizer rebuilds the tokenizer and gives "
            "other ids than the model was trained on. Load it with PreTrainedTokenizerFast."
        )


def takes_type_ids(config: Any, task: Task) -> bool:
    """Tell whether the model is told which of two texts each token is in, as BERT is."""
    return len(task.text_keys) == 2 and getattr(config, "type_vocab_size", 0) > 1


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
    return bool(auto(texts)["input_ids"] == [encoding.ids for encoding in expected])


@torch.no_grad()
def _save_sharded(folder: Path, model: Any, ranks: Ranks) -> None:
    """Write what `save_pretrained` would, of a model that no rank has in full.

    Rank 0 collects one file's tensors at a time in the host's memory. It reads no rank's files.
    """
    files = _group_into_files(dict(named_shards(model)))
    for file_name, shards in files.items():
        tensors: dict[str, Any] = {name: s.gather_on_rank0(ranks) for name, s in shards.items()}
        with ranks.independently():
            if ranks.is_rank0:
                folder.mkdir(exist_ok=True)
                save_file(tensors, folder / file_name, {"format": "pt"})
        tensors.clear()
    ranks.on_rank0(lambda: _save_config_and_index(folder, model, files))


def _group_into_files(shards: dict[str, Shard]) -> dict[str, dict[str, Shard]]:
    groups: list[dict[str, Shard]] = []
    room = 0
    for name, shard in shards.items():
        if _full_bytes(shard) > room:
            groups.append({})
            room = FILE_SIZE
        groups[-1][name] = shard
        room -= _full_bytes(shard)
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {
        f"model-{number:05d}-of-{len(groups):05d}.safetensors": group
        for number, group in enumerate(groups, start=1)
    }


def _full_bytes(shard: Shard) -> int:
    return math.prod(shard.full_shape) * shard.local.element_size()


def _save_config_and_index(folder: Path, model: Any, files: dict[str, dict[str, Shard]]) -> None:
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if len(files) > 1:
        total = sum(_full_bytes(shard) for shards in files.values() for shard in shards.values())
        weight_map = {name: file_name for file_name, shards in files.items() for name in shards}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
