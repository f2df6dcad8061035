"""A run's model as others use it: writing it as a Hugging Face folder."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import GenerationConfig

from corpusmill._base.console import Console
from corpusmill._base.errors import as_os_errors
from corpusmill._base.ownership import find_run
from corpusmill._device import accelerators
from corpusmill._device.devices import free_memory
from corpusmill._model import lora
from corpusmill._model.families import family_of
from corpusmill._model.kernels.switching import use_kernels
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.shards import move_model, named_shards
from corpusmill._run import adapting
from corpusmill._run.card import adapter_card
from corpusmill._run.card_files import write_text
from corpusmill._run.embedder_files import write_embedding
from corpusmill._run.folder import CARD, TEMPLATE_KEY, FinishedModel, Run, RunState
from corpusmill._run.model_folders import (
    Checksums,
    has_other_weights,
    has_whole_model,
    is_whole,
    move_in,
    staging,
)
from corpusmill._run.pretrained import load_to_adapt
from corpusmill._run.recipe import Lora
from corpusmill._run.saved_tokenizer import (
    chat_stop_ids,
    chat_template_of,
    save_tokenizer,
    tokenizer_for_users,
)
from corpusmill._tokenize.tokenizer import Tokenizer

FILE_SIZE = 1 << 30  # A sharded or very large model is written about this many bytes at a time.
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def has_finished_model(run: Run, state: RunState) -> bool:
    """Return whether model/ and adapter/ have nothing that the checkpoints must restore."""
    if not has_whole_model(run, state):
        return False
    assert state.recipe
    assert state.finished
    if not any(run.checkpoints.glob("step-*")):
        return True
    if has_other_weights(run.model, state.finished.files):
        return False
    if not isinstance(state.recipe.start.origin, Lora):
        return True
    written = state.finished.adapter
    is_there = is_whole(run.adapter, written or lora.ADAPTER_FILES)
    return is_there and not has_other_weights(run.adapter, written)


def save_finished_model(
    run: Run,
    state: RunState,
    model: Any,
    tokenizer: Tokenizer,
    ranks: Ranks,
    console: Console,
    best_step: int | None = None,
) -> None:
    """Replace the run's own files in model/ and adapter/, and note their checksums in its state."""
    step = state.steps if best_step is None else best_step
    if lora.has_adapters(model):
        with ranks.independently():
            if ranks.is_rank0:
                model = _save_adapters(run, state, model, tokenizer, step, console)
    earlier = state.finished or FinishedModel(0, {})

    def store(files: Checksums) -> None:
        state.finished = FinishedModel(state.steps, files, best_step, earlier.adapter)
        run.write_state(state)

    with staging(run.model) as new:
        write_model(new, state, model, tokenizer, ranks, console)
        ranks.on_rank0(lambda: move_in(new, run.model, earlier.files, store, step, console))


def _save_adapters(
    run: Run, state: RunState, model: Any, tokenizer: Tokenizer, step: int, console: Console
) -> Any:
    """Write adapter/, and return the model with the adapters merged into it."""
    recipe, earlier = state.recipe, state.finished or FinishedModel(0, {})
    assert recipe
    assert recipe.start.init

    def store(files: Checksums) -> None:
        # Until model/ has followed, the two folders are the end of no run.
        state.finished = msgspec.structs.replace(earlier, steps=0, adapter=files)
        run.write_state(state)

    use_kernels(model, ())
    with staging(run.adapter) as new:
        with _writing_weights(new):
            is_causal = not family_of(model.config).is_masked
            lora.save_adapters(model, new, _base_for_peft(recipe.start.init), is_causal)
        write_text(new / CARD, adapter_card(recipe, is_causal))  # PEFT's own is an empty form.
        tokenizer_for_users(tokenizer, model.config, recipe).save(new)
        move_in(new, run.adapter, earlier.adapter, store, step, console)
    # This comes second, since it may take all the memory that the machine has.
    return adapting.merge(adapting.ready_to_merge(model, state, lambda: load_to_adapt(recipe)))


def _base_for_peft(init: str) -> str:
    """Name a folder from the working directory, in a form that is never looked up on the Hub."""
    if not os.path.isabs(init):
        return init
    run = find_run(init)
    folder = Run(run.path).model if run and not run.checkpoint else init
    with suppress(ValueError):  # No relative path leads to another of Windows's drives.
        folder = os.path.relpath(folder)
    parts = Path(folder).parts
    names = [part for part in parts if part != os.pardir]
    # An adapter may be shared, so it does not name the folders that lead to a base far away.
    own = 2 if names[-1:] == ["model"] else 1
    is_far = (os.path.isabs(folder) or os.pardir in parts) and len(names) > own
    return os.path.join(os.curdir, *(names[-own:] if is_far else parts))


@contextmanager
def _writing_weights(folder: Path) -> Iterator[None]:
    """safetensors has an error of its own for a full disk, and ignores the umask."""
    with as_os_errors(SafetensorError):
        yield
    mode = folder.stat().st_mode & 0o666
    for path in folder.glob("*.safetensors"):
        if path.stat().st_mode & 0o666 != mode:  # A drive without modes may refuse to set one.
            path.chmod(mode)


def write_model(
    folder: Path, state: RunState, model: Any, tokenizer: Tokenizer, ranks: Ranks, console: Console
) -> None:
    """Write the weights, configuration and tokenizer. All ranks call this, and rank 0 writes."""
    family, recipe = family_of(model.config), state.recipe
    assert recipe
    chat = chat_template_of(tokenizer) if state.corpus and state.corpus.has_chats else None
    if chat and not family.is_masked:
        model.generation_config.eos_token_id = chat_stop_ids(chat, tokenizer)
    if recipe.learns_answers:  # A random draw or a penalty would leave the written answer.
        ids = {name: getattr(model.generation_config, name) for name in _SPECIAL_IDS}
        model.generation_config = GenerationConfig(do_sample=False, **ids)  # type: ignore[no-untyped-call]
    vars(model.config).pop(TEMPLATE_KEY, None)  # That of --init no longer holds.
    if state.corpus and state.corpus.template:
        setattr(model.config, TEMPLATE_KEY, msgspec.to_builtins(state.corpus.template))
    use_kernels(model, ())
    if recipe.objective.head == "language":
        family.prepare_for_saving(model, recipe.start.init_type)
    if accelerators.needs_static_shapes(model.device):
        move_model(model, torch.device("cpu"))
    if any(shard.spec for _, shard in named_shards(model)):
        _save_sharded(folder, model, ranks)
    else:
        ranks.on_rank0(lambda: _save_whole(folder, model))
    ranks.on_rank0(lambda: save_tokenizer(folder, model.config, tokenizer, recipe, console))
    if embedder := recipe.embedder:
        write_embedding(folder, embedder.embedding, model.config.hidden_size, embedder.max_length)


def _save_whole(folder: Path, model: Any) -> None:
    """A file's tensors pass through main memory together, and that may be less than a GPU's."""
    size = sum(parameter.nbytes for parameter in model.parameters())
    is_large = size > FILE_SIZE and 2 * size > free_memory(torch.device("cpu"), None)
    with _writing_weights(folder):
        model.save_pretrained(folder, **{"max_shard_size": FILE_SIZE} if is_large else {})


@torch.no_grad()
def _save_sharded(folder: Path, model: Any, ranks: Ranks) -> None:
    """Write what `save_pretrained` would, of a model that no rank has in full.

    Rank 0 collects one file's tensors at a time in the host's memory. It reads no rank's files.
    """
    shards = dict(named_shards(model))
    split = split_state_dict_into_shards_factory(
        shards,
        get_storage_size=lambda shard: math.prod(shard.full_shape) * shard.local.element_size(),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=FILE_SIZE,
    )
    for file_name, names in split.filename_to_tensors.items():
        tensors: dict[str, Any] = {name: shards[name].gather_on_rank0(ranks) for name in names}
        with ranks.independently():
            if ranks.is_rank0:
                folder.mkdir(exist_ok=True)
                with _writing_weights(folder):
                    save_file(tensors, folder / file_name, {"format": "pt"})
        tensors.clear()
    ranks.on_rank0(lambda: _save_config_and_index(folder, model, split))


def _save_config_and_index(folder: Path, model: Any, split: Any) -> None:
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
