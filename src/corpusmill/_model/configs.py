"""Turning --model, --size and --init into a `transformers` configuration that fits the corpus."""

import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import transformers

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.files import cache_folder, write_bytes
from corpusmill._base.hashing import digest
from corpusmill._base.settings import suggestion
from corpusmill._model.families import FAMILIES, Family, family_of
from corpusmill._model.heads import auto_class
from corpusmill._model.sizes import Size, nearest_size, size_named
from corpusmill._tokenize.tokenizer import TokenizerInfo

LoadConfig = Callable[[str, str], Any]  # It is like `load_config`, and also knows runs.

_DROPOUT_NAME = re.compile(r"(?!classifier|summary).*(dropout(_prob)?|pdrop)")
_NOT_BY_LAYER = re.compile("token|architectures")
_NO_POSITIONS_YET = 0  # `fit_to_corpus` raises it to the length of a row.


class Architecture(NamedTuple):
    """A new run's configuration, and the size whose defaults suit it."""

    config: Any
    size: Size
    trained: str | None = None  # This names the trained model whose layers it has, if any.


def load_config(name: str, option: str) -> Any:
    """Load a configuration. `option` is the flag that named it, for the error."""
    path = os.path.expanduser(name)
    try:
        return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # The Hub's client and a configuration's checks raise anything.
        if "trust_remote_code" in str(error):
            raise CorpusmillError(
                f"{option} {name} needs code of its own, and corpusmill runs none that comes with "
                "a model. Name one whose architecture `transformers` has."
            ) from None
        choices = f"one of {', '.join(FAMILIES)}, or " if option == "--model" else "a run, "
        absent = "" if os.path.exists(path) else "is no folder here, and the Hub "
        raise CorpusmillError(
            f"{option} {name} {absent}gives no configuration ({first_line(error)}). "
            f"Name {choices}a folder with a config.json or a model on the Hub."
            f"{suggestion(name.lower(), FAMILIES)}"
        ) from None


def store_config(given: Any) -> str:
    """Write a configuration, or a model class's default one, into the cache. Return the file."""
    if isinstance(given, transformers.PreTrainedModel):
        raise CorpusmillError(
            "`model` takes no weights. Give its `config`, or save it and give the folder as `init`."
        )
    is_model_class = hasattr(given, "config_class")
    config = (
        given.config_class() if is_model_class else given() if isinstance(given, type) else given
    )
    is_registered = config.model_type in transformers.CONFIG_MAPPING
    if is_registered and is_model_class:
        is_registered = auto_class(config)._model_mapping.get(type(config), None) is given  # noqa: SLF001
    if not is_registered:
        raise CorpusmillError(
            f"{getattr(given, '__name__', type(given).__name__)} is not the registered language "
            f"model of the type {config.model_type}. Call AutoConfig.register, and "
            "AutoModelForCausalLM.register or AutoModelForMaskedLM.register."
        )
    values = config_to_dict(config)
    path = cache_folder() / "configs" / f"{digest(values)}.json"
    write_bytes(path, json.dumps(values, sort_keys=True).encode())
    return str(path)


def choose_config(
    model: str | None, size_name: str | None, init: str | None, load: LoadConfig
) -> Architecture:
    """Return the architecture that the three options name."""
    if init:
        return Architecture(*_config_from_init(model, size_name, init, load), init)
    if not model:
        raise CorpusmillError(
            "--model is needed, or a trained model to start from. Give one of these:\n"
            "  --init MODEL      to teach a trained model your questions, task or style, as in "
            "--init HuggingFaceTB/SmolLM2-135M-Instruct. A little text is enough.\n"
            "  --transfer MODEL  to carry a trained model over to another language, tokenizer or "
            "size. That takes megabytes of text.\n"
            "  --model FAMILY    to start from nothing, which takes the most text and time: "
            f"one of {', '.join(FAMILIES)}, or a config.json."
        )
    if model in FAMILIES:
        return of_family(FAMILIES[model], size_named(size_name or "small"))
    if size_name:
        hint = suggestion(model.lower(), FAMILIES)
        if hint and "/" not in model and not os.path.exists(model):
            raise CorpusmillError(f"--size is for a family, and --model {model} is none.{hint}")
        raise CorpusmillError(f"{model} has a size of its own. Leave out --size.")
    config = load(model, "--model")
    return Architecture(config, size_of(config))


def of_family(family: Family, size: Size) -> Architecture:
    config = transformers.AutoConfig.for_model(family.model_type, **family.config_for(size))
    config.max_position_embeddings = _NO_POSITIONS_YET
    set_dropout(config, 0.0)
    return Architecture(config, size)


def grown_config(source: Any, family: Family) -> Any:
    """Return a configuration of this family that can have the source's layers, or None."""
    values = family.config_grown_from(source, size_of(source))
    if not values:
        return None
    config = transformers.AutoConfig.for_model(family.model_type, **values)
    config.max_position_embeddings = _NO_POSITIONS_YET
    return config


def _config_from_init(
    model: str | None, size_name: str | None, init: str, load: LoadConfig
) -> tuple[Any, Size]:
    source = load(init, "--init")
    size = size_of(source)
    if size_name and size_name not in (size.name, _shape_of(source)):
        raise CorpusmillError(
            f"--init {init} decides the model's size. Leave out --size, or take "
            "what fits with --transfer in place of --init."
        )
    if not model:
        return source, size
    family = FAMILIES.get(model)
    wanted_type = family.model_type if family else load(model, "--model").model_type
    if wanted_type == source.model_type:
        return source, size
    if family and family.has_long_rows and (grown := grown_config(source, family)):
        return grown, size
    raise CorpusmillError(
        f"--init {init} is a {source.model_type}, and cannot become a {model}. Leave out --model, "
        "or take what fits with --transfer in place of --init."
    )


def size_of(config: Any) -> Size:
    return nearest_size(depth_and_width(config)[1])


def _shape_of(config: Any) -> str:
    return "{}x{}".format(*depth_and_width(config))


def depth_and_width(config: Any) -> tuple[int, int]:
    """A configuration that does not say is taken to be of BERT's size."""
    text = config.get_text_config()
    return int(getattr(text, "num_hidden_layers", 12)), int(getattr(text, "hidden_size", 768))


def with_depth(config: Any, layers: int) -> Any:
    """A list with a value for each layer, such as its kind of attention, is cut or repeated."""
    depth, values = depth_and_width(config)[0], config_to_dict(config)
    for name, value in values.items():
        if isinstance(value, list) and len(value) == depth and not _NOT_BY_LAYER.search(name):
            values[name] = [value[layer % depth] for layer in range(layers)]
    values[config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers
    try:
        return config_from_dict(values)
    except Exception:  # A configuration's checks raise anything.
        raise CorpusmillError(
            f"A {config.model_type} of {depth} layers cannot be given {layers}. "
            f"Give --size {_shape_of(config)}."
        ) from None


def default_seq_len(config: Any, size: Size) -> int:
    """Return the family's usual row length, or less if the configuration has fewer positions."""
    usual = family_of(config).default_seq_len(size)
    return min(usual, longest_row(config) or usual)


def longest_row(config: Any) -> int | None:
    """Return how many tokens the configuration has positions for, if it says."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", 0) or 0
    longest = positions - family_of(config).positions_needed(config, 0)
    return longest if longest >= 4 else None


def fit_to_corpus(
    architecture: Architecture,
    tokenizer: TokenizerInfo,
    seq_len: int,
    keeps_tokens: bool,
    dropout: float | None,
) -> None:
    """Give a configuration the corpus's vocabulary and special ids, and positions for a row."""
    config = architecture.config
    family = family_of(config)
    text = config.get_text_config()  # A model that also sees images keeps its text's values apart.
    vocab_size = max(tokenizer.vocab_size, text.vocab_size if keeps_tokens else 0)
    bos = tokenizer.prefix[0] if tokenizer.prefix else tokenizer.roles.get("bos", tokenizer.eos)
    # The pad id's embedding gets no gradient, which would be wrong for an EOS that also pads.
    has_pad = family.is_masked or tokenizer.pad != tokenizer.eos
    for each in (config, text):
        each.vocab_size, each.bos_token_id, each.eos_token_id = vocab_size, bos, tokenizer.eos
        each.pad_token_id = tokenizer.pad if has_pad else None
        for name, id in (("cls_token_id", bos), ("sep_token_id", tokenizer.eos)):
            if hasattr(each, name):
                setattr(each, name, id)
    fit_positions(config, seq_len, architecture.trained)
    if dropout is not None:
        set_dropout(text, dropout)
    config.dtype = "float32"


def fit_positions(config: Any, seq_len: int, trained: str | None) -> None:
    family = family_of(config)
    family.check(config, seq_len)
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    needed = family.positions_needed(config, seq_len)
    if positions is not None and 0 <= positions < needed:
        if trained and positions and not family.can_add_positions:
            raise CorpusmillError(
                f"{trained} knows {positions} positions, too few for --seq-len {seq_len}. "
                "Lower --seq-len."
            )
        text.max_position_embeddings = needed


def set_dropout(config: Any, probability: float) -> None:
    for name in _dropouts(config):
        setattr(config, name, float(probability))


def raise_hidden_dropout(config: Any, least: float) -> dict[str, float]:
    """Return the former values. Attention's stays: it is slow, and a T4's kernel takes none."""
    dropouts = _dropouts(config).items()
    former = {n: x for n, x in dropouts if x < least and not n.startswith(("attn", "attention"))}
    config.update(dict.fromkeys(former, least))
    return former


def _dropouts(config: Any) -> dict[str, float]:
    values = config.to_dict().items()
    return {n: x for n, x in values if _DROPOUT_NAME.fullmatch(n) and isinstance(x, int | float)}


def config_to_dict(config: Any) -> dict[str, Any]:
    """Return every value, so that a `transformers` with other defaults builds the same model."""
    values: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    return {k: v for k, v in values.items() if k not in ("_name_or_path", "transformers_version")}


def config_from_dict(values: dict[str, Any]) -> Any:
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(dict(values))
