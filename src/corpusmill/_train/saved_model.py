"""A run's model as others use it: writing it as a Hugging Face folder."""

import hashlib
import json
import math
import shutil
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import save_file

from corpusmill._base.console import Console
from corpusmill._base.files import read_bytes, rename, retry, temporary_name, write_bytes
from corpusmill._model import lora
from corpusmill._model.families import family_of
from corpusmill._model.kernels.switching import use_kernels
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.shards import Shard, move_model, named_shards
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train import accelerators, adapting
from corpusmill._train.recipe import Recipe, public_name
from corpusmill._train.run import CARD, TEMPLATE_KEY, FinishedModel, Run, RunState
from corpusmill._train.saved_tokenizer import chat_stop_ids, chat_template_of, save_tokenizer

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
        if (run.model / CARD).is_file():  # It may have the user's words, which no kill must lose.
            write_bytes(run.spare_card, read_bytes(run.model / CARD))
        if run.model.exists():
            rename(run.model, old)
        rename(new, run.model)
        state.finished = FinishedModel(state.steps, files, best_step)
        run.write_state(state)

    try:
        if lora.has_adapters(model):
            assert state.recipe
            with ranks.independently():
                model = _save_adapters(run, state.recipe, model) if ranks.is_rank0 else model
        write_model(new, state, model, tokenizer, ranks, console)
        ranks.on_rank0(commit)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)


def _save_adapters(run: Run, recipe: Recipe, model: Any) -> Any:
    """Replace adapter/, and return the model with the adapters merged into it."""
    assert recipe.init
    use_kernels(model, ())
    model, new = adapting.ready_to_merge(model, recipe), temporary_name(run.adapter)
    lora.save_adapters(model, new, public_name(recipe.init))
    shutil.rmtree(run.adapter, ignore_errors=True)
    rename(new, run.adapter)
    return adapting.merge(model)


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
    vars(model.config).pop(TEMPLATE_KEY, None)  # That of --init no longer holds.
    if state.corpus and state.corpus.template:
        setattr(model.config, TEMPLATE_KEY, msgspec.to_builtins(state.corpus.template))
    use_kernels(model, ())
    if not recipe.task:
        family.prepare_for_saving(model, recipe.init_type)
    if accelerators.needs_static_shapes(model.device):
        move_model(model, torch.device("cpu"))
    if any(shard.spec for _, shard in named_shards(model)):
        _save_sharded(folder, model, ranks)
    else:
        ranks.on_rank0(lambda: model.save_pretrained(folder))
    ranks.on_rank0(lambda: save_tokenizer(folder, model.config, tokenizer, recipe, console))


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
