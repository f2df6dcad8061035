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

# BERT and RoBERTa have the same output head under two sets of names.
_HEAD_NAMES = {
    "cls.predictions.transform.dense.": "lm_head.dense.",
    "cls.predictions.transform.LayerNorm.": "lm_head.layer_norm.",
    "cls.predictions.": "lm_head.",
}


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


@torch.no_grad()
def copy_weights(
    source: Any, model: Any, edit: Callable[[Tensor], AbstractContextManager[Tensor]]
) -> None:
    """Copy trained weights into a model, which may have more positions or a larger vocabulary.

    `edit` lends out one of the model's tensors in full, even if this rank holds only a shard.
    """
    trained_tensors = dict(_tensors_by_common_name(source))
    old_first = family_of(source.config).first_position(source.config)
    new_first = family_of(model.config).first_position(model.config)
    for name, parameter in _tensors_by_common_name(model):
        trained = trained_tensors.get(name)
        if trained is None:
            continue
        with edit(parameter) as tensor:
            if "position_embeddings" in name:
                # Repeating the table, as the Longformer paper does, keeps what neighbours mean.
                table = trained[old_first:]
                tensor[new_first:] = table[torch.arange(len(tensor) - new_first) % len(table)]
            elif tensor.shape == trained.shape:
                tensor.copy_(trained)
            else:  # The vocabulary has grown, and the new tokens start at the mean of the old.
                tensor[: len(trained)] = trained
                tensor[len(trained) :] = trained.float().mean(0)


def weights_digest(model: Any) -> str:
    whole = xxhash.xxh3_128()
    for parameter in model.parameters():
        whole.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return whole.hexdigest()


def _tensors_by_common_name(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors under names that BERT, RoBERTa, Longformer and BigBird have in common."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        name = name.removeprefix(f"{model.base_model_prefix}.")
        for bert_prefix, roberta_prefix in _HEAD_NAMES.items():
            if name.startswith(bert_prefix):
                name = roberta_prefix + name.removeprefix(bert_prefix)
                break
        yield name, tensor
