"""Building a model: with fresh weights, or from trained ones that may have to grow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import torch
import transformers
from torch import Tensor

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.hashing import seed_of
from corpusmill._base.units import first_few
from corpusmill._tokenize.tokenizer import Tokenizer, load_tokenizer, vocabulary
from corpusmill._train.configs import weights_of
from corpusmill._train.families import family_of
from corpusmill._train.shards import shard_of

# The same output head goes by two sets of names.
_HEAD_NAMES = {
    "cls.predictions.transform.dense.": "lm_head.dense.",
    "cls.predictions.transform.LayerNorm.": "lm_head.layer_norm.",
    "cls.predictions.": "lm_head.",
}


@contextmanager
def library_silenced() -> Iterator[None]:
    """transformers' warnings and bars are about choices that the user did not make."""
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


def auto_class(config: Any) -> Any:
    is_masked = family_of(config).objective == "mlm"
    return transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM


def fresh_model(config: Any, seed: int) -> Any:
    torch.manual_seed(seed_of("weights", seed))
    try:
        model = auto_class(config).from_config(config, dtype=torch.float32)
    except (ValueError, AssertionError, TypeError, KeyError) as error:
        raise CorpusmillError(
            f"The configuration gives no model ({first_line(error)}). Mend its config.json."
        ) from error
    return model


def check_same_tokenizer(init: str, tokenizer: Tokenizer, console: Console) -> None:
    """Trained embeddings mean nothing under another vocabulary. Added tokens are fine."""
    try:
        theirs = load_tokenizer(weights_of(init))
    except CorpusmillError:
        console.warn(f"--init {init} has no tokenizer.json to compare with the corpus's tokenizer.")
        return
    old, new = (vocabulary(msgspec.json.decode(t.json)) for t in (theirs, tokenizer))
    if any(new.get(piece) != id for piece, id in old.items()):
        raise CorpusmillError(
            f"--init {init} was trained with another tokenizer than the corpus's "
            f"({tokenizer.info.name}). Prepare the corpus with --tokenizer {weights_of(init)}."
        )


@torch.no_grad()
def take_weights(model: Any, init: str, is_split: bool, console: Console) -> None:
    """In the type that they are stored in, weights stay mapped from their files until touched."""
    name = weights_of(init)
    try:
        how: dict[str, Any] = {"dtype": torch.float32}
        if is_split:
            how = {"dtype": "auto", "config": transformers.AutoConfig.from_pretrained(name)}
            how["config"].dtype = None  # the files know better
        source, loading = auto_class(model.config).from_pretrained(
            name, output_loading_info=True, **how
        )
    except Exception as error:  # the Hub's client, safetensors and torch each have their own
        raise CorpusmillError(
            f"--init {init} has no weights that load ({first_line(error)}). "
            "Name a run, or a folder or Hub model with its weights."
        ) from None
    missing = sorted(name for name in loading["missing_keys"] if "pooler" not in name)
    if any(name.startswith(f"{source.base_model_prefix}.") for name in missing):
        raise CorpusmillError(
            f"--init {init} lacks weights that its configuration calls for: {first_few(missing)}. "
            "Name a folder that was saved with save_pretrained."
        )
    if missing:
        console.warn(
            f"--init {init} has no language-model head, so that starts from fresh weights."
        )
    trained = dict(_by_role(source))
    old, new = (family_of(m.config).first_position(m.config) for m in (source, model))
    for role, tensor in _by_role(model):
        if role in trained:
            with shard_of(tensor).edited() as whole:
                _take(whole, trained[role], role, old, new)


def _take(tensor: Tensor, trained: Tensor, role: str, old: int, new: int) -> None:
    """`old` and `new` are the models' first positions."""
    if "position_embeddings" in role:
        # Repeating the table, as the Longformer paper does, keeps what neighbours mean.
        table = trained[old:]
        tensor[new:] = table[torch.arange(len(tensor) - new) % len(table)]
    elif tensor.shape == trained.shape:
        tensor.copy_(trained)
    else:  # the vocabulary has grown
        tensor[: len(trained)] = trained
        tensor[len(trained) :] = trained.float().mean(0)


def _by_role(model: Any) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in model.state_dict(keep_vars=True).items():
        name = name.removeprefix(f"{model.base_model_prefix}.")
        prefix = next((prefix for prefix in _HEAD_NAMES if name.startswith(prefix)), None)
        yield (_HEAD_NAMES[prefix] + name.removeprefix(prefix) if prefix else name), tensor
