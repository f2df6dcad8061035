"""Picking out the keys of a configuration that decide a document, and with it a chunk's key.

A key that the mode does not use is left at its default, so that changing it tokenizes nothing.
"""

import inspect
import os
from collections.abc import Container
from typing import Any, Literal

import msgspec
from msgspec import UNSET

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import suggestion
from corpusmill._integrations.modelzoo.config import OBSOLETE_KEYS, Config, import_path
from corpusmill._integrations.modelzoo.hooks import BUILT_IN_HOOKS
from corpusmill._integrations.modelzoo.tokenizer import ConfiguredTokenizer
from corpusmill._shape.hook import hook_digest

Mode = Literal[
    "pretraining", "finetuning", "dpo", "embedding_training", "embedding_generation", "custom"
]

_HOOKS_MODULE = "cerebras.modelzoo.data_preparation.data_preprocessing.hooks"
_KWARGS_KEY = "processing.read_hook_kwargs"
_SECRET_KEYS = ("token", "use_auth_token")
# These keys decide where a token generator's rows go, and not what they are.
_JOB_KEYS = {"output_dir", "processes", "resume_from_checkpoint", "shuffle", "shuffle_seed"}


class ModelZooSettings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The keys of a configuration that decide a document. The row length is not among them.

    The fields are hashed into every chunk's key, so their names, order and defaults are frozen.
    """

    mode: Mode
    read_hook: str
    read_hook_kwargs: dict[str, Any]
    skips_bad_json: bool = False
    ftfy_normalizer: str | None = None  # None turns ftfy off.
    wikitext_detokenize: bool = False
    semantic_loss_weight: dict[str, int] = {}
    semantic_drop_mask: dict[str, bool] = {}
    semantic_attention_mask: dict[str, bool] = {}
    ignores_weights: bool = False  # Masked objectives give every text the loss weight 1.
    chunk_len_to_split: int = 0  # It is 0 without `split_text_to_tokenize`.
    remove_bos_in_chunks: bool = False
    eos_id: int | None = None
    sep_token: str = ""
    end_of_turn_token: str = ""
    chat_template: str = ""
    max_num_img: int = 0  # It is 0 without `is_multimodal`.
    num_patches: int = 1
    image_token: str = ""
    token_generator: str = ""
    params: dict[str, Any] = {}  # A token generator is given the whole configuration.
    # These two only say where things are, and are left out of the key.
    image_dir: str = ""
    tokenizer_folder: str = ""


def shape_settings_of(
    config: Config, tokenizer: ConfiguredTokenizer, seq_len: int
) -> ModelZooSettings:
    """Return the settings for the configuration's mode. Only a token generator sees `seq_len`."""
    setup, processing, dataset = config.setup, config.processing, config.dataset
    hook, kwargs = _read_hook(config)
    fields: dict[str, Any] = {
        "mode": setup.mode,
        "read_hook": hook,
        "read_hook_kwargs": kwargs,
        "skips_bad_json": processing.UNSAFE_skip_jsonl_decoding_errors,
    }
    if setup.mode == "custom":
        sections = recorded_sections(config, tokenizer, seq_len)
        return ModelZooSettings(
            **fields,
            params={name: _without(section, _JOB_KEYS) for name, section in sections.items()},
            token_generator=import_path(setup.token_generator or ""),
            tokenizer_folder=str(tokenizer.folder),
        )
    if not setup.mode.startswith("embedding"):
        fields |= {
            "ftfy_normalizer": processing.ftfy_normalizer if processing.use_ftfy else None,
            "wikitext_detokenize": processing.wikitext_detokenize,
            "semantic_loss_weight": {k: int(v) for k, v in processing.semantic_loss_weight.items()},
            "semantic_drop_mask": processing.semantic_drop_mask,
            "semantic_attention_mask": processing.semantic_attention_mask,
        }
    if setup.mode == "pretraining":
        if dataset.training_objective in ("mlm", "bert_pretraining"):
            fields["ignores_weights"] = True
        elif dataset.split_text_to_tokenize:
            fields["chunk_len_to_split"] = dataset.chunk_len_to_split
            fields["remove_bos_in_chunks"] = dataset.remove_bos_in_chunks
    if setup.mode in ("finetuning", "dpo"):
        fields["chat_template"] = dataset.chat_template or ""
    if setup.mode == "finetuning":
        eos_token = tokenizer.token_of(tokenizer.eos_id)
        fields["eos_id"] = tokenizer.eos_id
        fields["end_of_turn_token"] = processing.end_of_turn_token or eos_token
        fields["sep_token"] = _sep_token(config, tokenizer)
    if dataset.is_multimodal:
        fields |= {
            "image_dir": _image_dir(config),
            "max_num_img": dataset.max_num_img,
            "num_patches": 1 if dataset.use_single_image_token else dataset.num_patches,
            "image_token": dataset.image_token,
        }
    return ModelZooSettings(**fields)


def recorded_sections(
    config: Config, tokenizer: ConfiguredTokenizer, seq_len: int
) -> dict[str, dict[str, Any]]:
    """Return the configuration as data_params.json records it and a token generator gets it.

    That is as it was given, with the keys that ModelZoo adds, and without access tokens.
    """
    sections = {name: dict(section) for name, section in config.given.items()}
    sections["processing"] |= {
        "eos_id": tokenizer.eos_id,
        "pad_id": tokenizer.pad_id,
        "vocab_size": tokenizer.tokenizer.info.vocab_size,
        "max_seq_length": seq_len,
    }
    for name, key in (("processing", "tokenizer_params"), ("setup", "data")):
        if sections[name].get(key):
            sections[name][key] = _without(sections[name][key], _SECRET_KEYS)
    return sections


def _without(values: dict[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _sep_token(config: Config, tokenizer: ConfiguredTokenizer) -> str:
    """Return the text that goes between a prompt and its completion."""
    if config.dataset.sep_token is not UNSET:
        return config.dataset.sep_token or ""
    info = tokenizer.tokenizer.info
    sep_id = info.roles.get("sep")
    if sep_id is None and info.prefix and info.suffix and "mask" in info.roles:
        # RoBERTa's class names its closing token as the separator, though its files do not.
        sep_id = info.suffix[0]
    return tokenizer.token_of(sep_id) or "<|sep|>"


def _image_dir(config: Config) -> str:
    folder = os.path.abspath(os.path.expanduser(config.setup.image_dir or "."))
    if not os.path.isdir(folder):
        raise config.error("setup.image_dir", f"{folder} is not a folder. Check the path")
    return folder


def _read_hook(config: Config) -> tuple[str, dict[str, Any]]:
    """Return the hook's name and its arguments. A built-in hook is named without its module."""
    name, given = import_path(config.processing.read_hook), config.processing.read_hook_kwargs
    module, _, function = name.rpartition(":")
    # In earlier releases of ModelZoo, the fields' names stood under `data_keys`.
    flattened = _without(given, ["data_keys"]) | (given.get("data_keys") or {})
    if not any(str(key).endswith("_key") for key in flattened):
        raise config.error(_KWARGS_KEY, "name at least one field, as in `text_key: text`")
    if module in (_HOOKS_MODULE, ""):
        return function, _built_in_hook_kwargs(config, function, flattened)
    try:
        hook_digest(name)  # This fails if the hook cannot be found.
    except CorpusmillError as error:
        advice = "Copy the function into a file of your own and name that, as in my_hooks:function"
        raise config.error("processing.read_hook", f"{error} {advice}") from None
    return name, given


def _built_in_hook_kwargs(config: Config, function: str, given: dict[str, Any]) -> dict[str, Any]:
    """Check the arguments against the hook's signature, and drop the obsolete and the null ones."""
    if function not in BUILT_IN_HOOKS:
        hint = suggestion(function, BUILT_IN_HOOKS) or f" They are {', '.join(BUILT_IN_HOOKS)}"
        raise config.error("processing.read_hook", f"{function} is not a built-in hook.{hint}")
    parameters = dict(inspect.signature(BUILT_IN_HOOKS[function]).parameters)
    del parameters["record"]
    for key in given:
        if key in parameters:
            continue
        if key not in OBSOLETE_KEYS:
            hint = suggestion(key, list(parameters)) or f" It takes {', '.join(parameters)}"
            raise config.error(f"{_KWARGS_KEY}.{key}", f"{function} has no such argument.{hint}")
        config.ignored_keys.add(f"{_KWARGS_KEY}.{key}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and given.get(key) is None:
            raise config.error(f"{_KWARGS_KEY}.{key}", f"{function} needs this key. Add it")
    return {key: value for key, value in given.items() if key in parameters and value is not None}
