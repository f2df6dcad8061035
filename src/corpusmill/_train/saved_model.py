"""A run's model as others use it: writing it as a Hugging Face folder, and loading it again."""

import hashlib
import json
import math
import shutil
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.files import retry, temporary_name
from corpusmill._model.building import auto_class, fresh_model
from corpusmill._model.configs import config_from_dict
from corpusmill._model.families import family_of
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.shards import Shard, move_model, named_shards
from corpusmill._shape.chat import ChatTemplate
from corpusmill._shape.chat_templates import templates_in, token_names
from corpusmill._shape.context import Markers
from corpusmill._tokenize.hard_strings import hard_strings
from corpusmill._tokenize.tokenizer import Tokenizer, load_stored, vocabulary
from corpusmill._train import accelerators
from corpusmill._train.checkpoints import Checkpoints
from corpusmill._train.run import FinishedModel, Run, RunState
from corpusmill._train.training_state import restore_weights

FILE_SIZE = 1 << 30  # Rank 0 collects about this many bytes of a sharded model at a time.


class TrainedModel(NamedTuple):
    """A run's model as it stood after a step."""

    model: Any
    tokenizer: Tokenizer
    step: int


def load_trained(run: Run, state: RunState, console: Console) -> TrainedModel:
    """Load the finished model, or else the newest checkpoint's, on the CPU."""
    if not state.recipe or not state.corpus or not state.has_saved:
        raise CorpusmillError(f"The run {run} has saved nothing yet. Let it train for longer.")
    config = config_from_dict(state.recipe.config)
    try:
        tokenizer = load_stored(run.tokenizer, state.corpus.tokenizer)
    except DamagedError:
        raise CorpusmillError(
            f"The tokenizer of {run} is damaged. Run its training command again to restore it."
        ) from None
    if has_finished_model(run, state):
        model = auto_class(config).from_pretrained(run.model)
        return TrainedModel(model.eval(), tokenizer, state.steps)
    model = fresh_model(config, state.recipe.seed)
    checkpoints = Checkpoints(run, state, Ranks(), console)
    step = checkpoints.restore(partial(restore_weights, model), state.steps).step
    console.say(f"Using the checkpoint of step {step:,} of {state.steps:,}.")
    return TrainedModel(model.eval(), tokenizer, step)


def has_finished_model(run: Run, state: RunState) -> bool:
    """Return whether model/ is undamaged, and is the end of the run at its present length."""
    if state.finished is None or state.finished.steps != state.steps:
        return False
    return all(
        (run.model / name).is_file() and _checksum(run.model / name) == checksum
        for name, checksum in state.finished.files.items()
    )


def save_finished_model(
    run: Run, state: RunState, model: Any, tokenizer: Tokenizer, ranks: Ranks, console: Console
) -> None:
    """Replace model/ by renaming, and note its checksums in the run's state."""
    new, old = temporary_name(run.model), temporary_name(run.model)

    def commit() -> None:
        files = {path.name: _checksum(path) for path in sorted(new.iterdir())}
        if run.model.exists():
            run.model.rename(old)
        new.rename(run.model)
        state.finished = FinishedModel(state.steps, files)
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
    chat = chat_template_of(state, tokenizer)
    if chat and not family.is_masked:
        model.generation_config.eos_token_id = chat_stop_ids(chat, tokenizer)
    family.prepare_for_saving(model, recipe.init_type)
    if accelerators.needs_static_shapes(model.device):
        move_model(model, torch.device("cpu"))
    if any(shard.spec for _, shard in named_shards(model)):
        _save_sharded(folder, model, ranks)
    else:
        ranks.on_rank0(lambda: model.save_pretrained(folder))
    ranks.on_rank0(
        lambda: _save_tokenizer(folder, model.config, tokenizer, recipe.seq_len, console)
    )


def chat_template_of(state: RunState, tokenizer: Tokenizer) -> ChatTemplate | None:
    """Return the chat template, if the model was trained on chats."""
    source = templates_in(tokenizer.config).get("default")
    if not (source and state.corpus and state.corpus.has_chats):
        return None
    markers = Markers(msgspec.json.decode(tokenizer.json)["added_tokens"])
    return ChatTemplate(source, token_names(tokenizer.config), markers)


def chat_stop_ids(chat: ChatTemplate, tokenizer: Tokenizer) -> list[int]:
    """Return the ids that end an answer: the template's end of a turn, and EOS."""
    end_of_turn = vocabulary(msgspec.json.decode(tokenizer.json)).get(chat.end_marker or "")
    return list(dict.fromkeys(id for id in (end_of_turn, tokenizer.info.eos) if id is not None))


def _save_tokenizer(
    folder: Path, config: Any, tokenizer: Tokenizer, seq_len: int, console: Console
) -> None:
    family = family_of(config)
    if not family.is_masked:
        tokenizer = tokenizer.for_prompts()
    settings = tokenizer.config | {"model_max_length": seq_len}
    Tokenizer(tokenizer.info, tokenizer.json, settings).save(folder)
    if family.is_generic and not _auto_tokenizer_agrees(folder, tokenizer):
        console.warn(
            f"for a {config.model_type}, AutoTokenizer rebuilds the tokenizer and gives "
            "other ids than the model was trained on. Load it with PreTrainedTokenizerFast."
        )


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
