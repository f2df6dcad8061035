"""The part of a configuration that decides documents."""

import inspect
import os
from typing import Any

from msgspec import UNSET

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import suggestion
from corpusmill._modelzoo.config import Config
from corpusmill._modelzoo.keys import INERT
from corpusmill._modelzoo.shape.hooks import BUILT_IN
from corpusmill._modelzoo.shape.settings import ModelZooSettings
from corpusmill._modelzoo.tokenizer import Vocabulary, with_colon
from corpusmill._shape.hook import hook_digest

_MODULE = "cerebras.modelzoo.data_preparation.data_preprocessing.hooks"
_KWARGS = "processing.read_hook_kwargs"
# They decide where a token generator's rows go, not what they are.
_OF_THE_JOB = {"output_dir", "processes", "resume_from_checkpoint", "shuffle", "shuffle_seed"}


def shape_of(config: Config, vocabulary: Vocabulary, length: int) -> ModelZooSettings:
    """`length` matters only to a token generator."""
    setup, processing, data = config.setup, config.processing, config.dataset
    hook, arguments = _hook(config)
    found: dict[str, Any] = {"mode": setup.mode, "read_hook": hook, "read_hook_kwargs": arguments}
    found["skips_bad_json"] = processing.UNSAFE_skip_jsonl_decoding_errors
    if setup.mode == "custom":
        params = sections_of(config, vocabulary, length)
        found["params"] = {
            s: {k: v for k, v in keys.items() if k not in _OF_THE_JOB} for s, keys in params.items()
        }
        found["token_generator"] = with_colon(setup.token_generator or "")
        found["tokenizer_folder"] = str(vocabulary.folder)
    elif not setup.mode.startswith("embedding"):
        found |= {
            "ftfy_normalizer": processing.ftfy_normalizer if processing.use_ftfy else None,
            "wikitext_detokenize": processing.wikitext_detokenize,
            "semantic_loss_weight": {k: int(v) for k, v in processing.semantic_loss_weight.items()},
            "semantic_drop_mask": processing.semantic_drop_mask,
            "semantic_attention_mask": processing.semantic_attention_mask,
        }
    if setup.mode == "pretraining":
        is_masked = data.training_objective in ("mlm", "bert_pretraining")
        found["ignores_weights"] = is_masked
        if data.split_text_to_tokenize and not is_masked:
            found |= {
                key: getattr(data, key) for key in ("chunk_len_to_split", "remove_bos_in_chunks")
            }
    if setup.mode in ("finetuning", "dpo"):
        found["chat_template"] = data.chat_template or ""
    if setup.mode == "finetuning":
        ending = processing.end_of_turn_token or vocabulary.piece(vocabulary.eos)
        found |= {"eos_id": vocabulary.eos, "end_of_turn_token": ending}
        found["sep_token"] = (
            _separator(vocabulary) if data.sep_token is UNSET else data.sep_token or ""
        )
    if data.is_multimodal and setup.mode != "custom":
        folder = os.path.abspath(os.path.expanduser(setup.image_dir or "."))
        if not os.path.isdir(folder):
            raise config.error("setup.image_dir", f"{folder} is not a folder. Check the path")
        found |= {
            "image_dir": folder,
            "max_num_img": data.max_num_img,
            "image_token": data.image_token,
        }
        found["num_patches"] = 1 if data.use_single_image_token else data.num_patches
    return ModelZooSettings(**found)


def sections_of(config: Config, vocabulary: Vocabulary, length: int) -> dict[str, dict[str, Any]]:
    """The configuration as given, with what ModelZoo adds, and without passwords."""
    sections = {name: dict(keys) for name, keys in config.given.items()}
    processing, size = sections["processing"], vocabulary.tokenizer.info.vocab_size
    processing |= {"eos_id": vocabulary.eos, "pad_id": vocabulary.pad, "vocab_size": size}
    processing["max_seq_length"] = length
    for keys, name in ((processing, "tokenizer_params"), (sections["setup"], "data")):
        if keys.get(name):
            keys[name] = {
                k: v for k, v in keys[name].items() if k not in ("token", "use_auth_token")
            }
    return sections


def _separator(vocabulary: Vocabulary) -> str:
    """RoBERTa's class names its closing token as the separator, though its files do not."""
    info = vocabulary.tokenizer.info
    id = info.roles.get(
        "sep", info.suffix[0] if info.prefix and info.suffix and "mask" in info.roles else None
    )
    return vocabulary.piece(id) or "<|sep|>"


def _hook(config: Config) -> tuple[str, dict[str, Any]]:
    name, given = with_colon(config.processing.read_hook), config.processing.read_hook_kwargs
    module, _, function = name.rpartition(":")
    # In earlier releases the fields' names stood under data_keys.
    flat = {k: v for k, v in given.items() if k != "data_keys"} | (given.get("data_keys") or {})
    if not any(str(key).endswith("_key") for key in flat):
        raise config.error(_KWARGS, "name at least one field, as in `text_key: text`")
    if module in (_MODULE, ""):
        return function, _checked(config, function, flat)
    try:
        hook_digest(name)
    except CorpusmillError as error:
        step = "Copy the function into a file of your own and name that, as in my_hooks:function"
        raise config.error("processing.read_hook", f"{error} {step}") from None
    return name, given


def _checked(config: Config, function: str, given: dict[str, Any]) -> dict[str, Any]:
    if function not in BUILT_IN:
        hint = suggestion(function, BUILT_IN) or f" They are {', '.join(BUILT_IN)}"
        raise config.error("processing.read_hook", f"{function} is not a built-in hook.{hint}")
    _, *parameters = inspect.signature(BUILT_IN[function]).parameters.values()
    known = [parameter.name for parameter in parameters]
    for key in given.keys() & INERT - set(known):
        config.ignored.add(f"{_KWARGS}.{key}")
        del given[key]
    for key in given.keys() - set(known):
        hint = suggestion(key, known) or f" It takes {', '.join(known)}"
        raise config.error(f"{_KWARGS}.{key}", f"{function} has no such argument.{hint}")
    for parameter in parameters:
        if parameter.default is parameter.empty and given.get(parameter.name) is None:
            raise config.error(f"{_KWARGS}.{parameter.name}", f"{function} needs this key. Add it")
    return {key: value for key, value in given.items() if value is not None}
