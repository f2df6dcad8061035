"""Building a model, with fresh weights or with trained ones that may have to grow."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.hashing import seed_of
from corpusmill._base.units import first_few
from corpusmill._model.families import family_of
from corpusmill._model.heads import Head, auto_class

# This lends out one of a model's tensors in full, even if this rank holds only a shard.
Edit = Callable[[Tensor], AbstractContextManager[Tensor]]


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide the library's warnings and bars, which are about choices that the user did not make."""
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def fresh_model(config: Any, seed: int, head: Head = "language") -> Any:
    """Build a model on the CPU, with random weights that depend only on the seed."""
    torch.manual_seed(seed_of("weights", seed))
    try:
        return auto_class(config, head).from_config(config, dtype=torch.float32)
    except (ValueError, AssertionError, TypeError, KeyError) as error:
        raise CorpusmillError(
            f"The configuration gives no model ({first_line(error)}). Mend its config.json."
        ) from error


def load_weights(
    path: str, described: str, config: Any, head: Head, keep_dtype: bool
) -> tuple[Any, tuple[str, ...]]:
    """Load a folder or a Hub model. Return it, and the weights of its head that the files lack.

    With `keep_dtype` nothing is converted to fp32, so the weights stay mapped from their files
    until they are touched. A rank that has no room for the whole model needs that.
    """
    auto = auto_class(config, head)
    try:
        options: dict[str, Any] = {"dtype": torch.float32}
        if keep_dtype:
            options = {"dtype": "auto", "config": transformers.AutoConfig.from_pretrained(path)}
            options["config"].dtype = None  # The files' own type counts, whatever this says.
        model, loading = auto.from_pretrained(path, output_loading_info=True, **options)
    except Exception as error:  # The Hub's client, safetensors and torch each have their own.
        raise CorpusmillError(
            f"{described} has no weights that load ({first_line(error)}). "
            "Name a run, or a folder or Hub model with its weights."
        ) from None
    missing = sorted(name for name in loading["missing_keys"] if "pooler" not in name)
    body = "" if model is model.base_model else f"{model.base_model_prefix}."
    if any(name.startswith(body) for name in missing):
        raise CorpusmillError(
            f"{described} lacks weights that its configuration calls for: {first_few(missing)}. "
            "Name a folder that was saved with save_pretrained."
        )
    return model, tuple(missing)


def convert_weights(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Move and convert one tensor at a time, so that no second copy of the model ever exists.

    Unlike `Module.to`, this leaves a buffer in fp32, since rotary frequencies need all its digits.
    """
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(device, dtype)
    for buffer in model.buffers():
        if buffer.dtype in (torch.float16, torch.bfloat16):
            buffer.data = buffer.data.to(dtype)
    model.to(device)
    model.config.dtype = dtype


def _grown(trained: Tensor, tokens: int) -> Tensor:
    """Give a vocabulary more tokens, which start at the mean of the old."""
    if tokens == len(trained):
        return trained
    mean = trained.float().mean(0, keepdim=True)
    return torch.cat([trained, mean.expand(tokens - len(trained), *trained.shape[1:])])


@torch.no_grad()
def copy_weights(
    source: Any, model: Any, edit: Edit, for_tokens: Callable[[Tensor, int], Tensor] = _grown
) -> None:
    """Copy trained weights into a model, which may have other positions, tokens or layers.

    `for_tokens` turns a tensor with a row for each of the source's tokens into one for the model's.
    """
    trained_tensors, copied = dict(tensors_by_common_name(source)), set()
    by_token = set(map(id, _vocabulary_tensors(source)))
    # RoBERTa and its relatives count positions from their pad id.
    old_first = family_of(source.config).positions_needed(source.config, 0)
    new_first = family_of(model.config).positions_needed(model.config, 0)
    for name, parameter in tensors_by_common_name(model):
        trained = trained_tensors.get(name)
        if trained is None and "token_type_embeddings" in name:
            trained = torch.zeros(parameter.shape)
        if trained is None or id(parameter) in copied:  # Tied weights have several names.
            continue
        copied.add(id(parameter))
        with edit(parameter) as tensor:
            if "position_embeddings" in name or name == "wpe.weight":
                # Repeating the table, as the Longformer paper does, keeps what neighbours mean.
                table = trained[old_first:]
                tensor[new_first:] = table[torch.arange(len(tensor) - new_first) % len(table)]
            elif id(trained) in by_token or tensor.shape != trained.shape:
                tensor.copy_(for_tokens(trained, len(tensor)))
            else:
                tensor.copy_(trained)


def _vocabulary_tensors(model: Any) -> list[Tensor]:
    modules = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    tokens = len(model.get_input_embeddings().weight)  # DeBERTa names another matrix as its output.
    return [p for module in modules for p in module.parameters() if len(p) == tokens]


def weights_digest(model: Any) -> str:
    whole = xxhash.xxh3_128()
    for parameter in model.parameters():
        whole.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return whole.hexdigest()


def tensors_by_common_name(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors under names that BERT and all that can have its layers have in common."""
    common_names = family_of(model.config).common_names
    for name, tensor in model.state_dict(keep_vars=True).items():
        name = name.removeprefix(f"{model.base_model_prefix}.")
        for own, common in common_names.items():
            name = name.replace(own, common)
        yield name, tensor
