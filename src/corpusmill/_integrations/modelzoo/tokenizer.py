"""Loading a configuration's tokenizer as a tokenizer.json, and choosing the EOS and pad ids."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corpusmill._base.errors import CorpusmillError, explain_os_errors, first_line, require
from corpusmill._base.files import cache_folder
from corpusmill._base.hashing import digest
from corpusmill._integrations.modelzoo.config import Config, import_path
from corpusmill._shape.hook import load_object
from corpusmill._tokenize.hard_strings import hard_strings
from corpusmill._tokenize.locate import SlowTokenizerError
from corpusmill._tokenize.tokenizer import Tokenizer, load_tokenizer, tokenizer_from, vocabulary

_PARAMS_KEY = "processing.tokenizer_params"
_END_OF_TEXT = "<|endoftext|>"
_ROLES = ("bos", "eos", "pad", "unk", "mask", "cls", "sep")
# These parameters change no text's ids, so a tokenizer that has only them needs no `transformers`.
_PARAMS_WITHOUT_EFFECT = {
    "trust_remote_code",
    "use_fast",
    "model_max_length",
    "clean_up_tokenization_spaces",
}


@dataclass
class ConfiguredTokenizer:
    """A tokenizer, with the EOS and pad ids that result from the configuration's overrides."""

    tokenizer: Tokenizer
    folder: Path  # A copy is saved here, which a token generator loads with `transformers`.
    token_ids: dict[str, int]
    eos_id: int | None
    pad_id: int

    def token_of(self, id: int | None) -> str:
        """Return the token that has this id, or "" if there is none."""
        return next((token for token, other in self.token_ids.items() if other == id), "")


def configured_tokenizer(config: Config) -> ConfiguredTokenizer:
    """Load the tokenizer, add the image token if it is new, and save a copy in the cache."""
    dataset = config.dataset
    tokenizer = _load(config)
    token_ids = vocabulary(json.loads(tokenizer.json))
    if dataset.is_multimodal and dataset.image_token not in token_ids:
        if dataset.register_special_image_token:
            tokenizer = tokenizer.with_tokens((dataset.image_token,))
            token_ids[dataset.image_token] = tokenizer.info.vocab_size - 1
        elif dataset.use_single_image_token:
            raise config.error(
                "dataset.image_token",
                "it is not in the vocabulary. Set register_special_image_token",
            )
    eos_id, pad_id = _eos_and_pad(config, tokenizer)
    folder = cache_folder() / "tokenizers" / digest(tokenizer.info.identity, tokenizer.config)
    with explain_os_errors(folder):
        tokenizer.save(folder)
    return ConfiguredTokenizer(tokenizer, folder, token_ids, eos_id, pad_id)


def _eos_and_pad(config: Config, tokenizer: Tokenizer) -> tuple[int | None, int]:
    """Apply `eos_id` and then `pad_id`. As in ModelZoo, `eos_id` sets the pad id too."""
    processing, size = config.processing, tokenizer.info.vocab_size
    eos = tokenizer.info.roles.get("eos")
    pad = tokenizer.info.roles.get("pad", eos)
    if processing.eos_id is not None:
        eos = pad = processing.eos_id
    if processing.pad_id is not None:
        pad = processing.pad_id
        if eos is None:  # ModelZoo also replaces an EOS of 0, though that is a real token's id.
            eos = pad
    if pad is None:
        raise config.error(
            "processing.pad_id", "the tokenizer has no pad or EOS token. Give this key"
        )
    for key, id in (("eos_id", eos), ("pad_id", pad)):
        if (id or 0) >= size:
            raise config.error(
                f"processing.{key}", f"the vocabulary has {size:,} ids. Give one of them"
            )
    return eos, pad


def _load(config: Config) -> Tokenizer:
    name, params = config.processing.huggingface_tokenizer, config.processing.tokenizer_params
    if name:
        if params.keys() <= _PARAMS_WITHOUT_EFFECT:
            with suppress(SlowTokenizerError):
                return load_tokenizer(name, converts=False)
        purpose = "A tokenizer with tokenizer_params, or without a tokenizer.json,"
        auto = require("transformers", "train", purpose).AutoTokenizer
        params = params | {"use_fast": True}
        return _unwrap(config, name, lambda: auto.from_pretrained(name, **params))

    name = config.processing.custom_tokenizer or ""
    if name == "neoxtokenizer":
        spec = json.loads(load_tokenizer(_file_param(config, "encoder_file")).json)
        return tokenizer_from(name, spec, {"eos_token": _END_OF_TEXT, "pad_token": "<|padding|>"})
    if name == "gpt2tokenizer":
        return load_gpt2(_file_param(config, "encoder_file"), _file_param(config, "vocab_file"))
    if ":" not in name and "." not in name:
        raise config.error(
            "processing.custom_tokenizer", "give gpt2tokenizer, neoxtokenizer or module:Class"
        )
    tokenizer_class = load_object(import_path(name))
    return _unwrap(config, name, lambda: tokenizer_class(**params))


def _file_param(config: Config, key: str) -> str:
    path = Path(str(config.processing.tokenizer_params.get(key, ""))).expanduser()
    if not path.is_file():
        raise config.error(
            f"{_PARAMS_KEY}.{key}", "this must name a file of the tokenizer. Check the path"
        )
    return str(path)


def load_gpt2(vocab: str, merges: str) -> Tokenizer:
    """Build ModelZoo's `gpt2tokenizer` from the paths of its vocabulary and its merges."""
    import tokenizers

    try:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(vocab, merges))
    except Exception as error:  # The library raises the base class.
        raise CorpusmillError(
            f"{vocab} and {merges} are no GPT-2 tokenizer ({first_line(error)}). "
            "Give the vocabulary's JSON as encoder_file, and the merges as vocab_file."
        ) from None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer_from("gpt2tokenizer", json.loads(backend.to_str()), {}, (_END_OF_TEXT,))


def _unwrap(config: Config, name: str, build: Callable[[], Any]) -> Tokenizer:
    """Build an object that wraps a `tokenizers.Tokenizer`, and take that out of it.

    Only the inner tokenizer is used later, so both must give the same ids on some hard strings.
    """
    texts = [text.decode() for text in hard_strings(())[:9]]
    try:
        with redirect_stdout(sys.stderr):
            wrapper = build()
            backend = _backend_of(wrapper)
            wrapper_ids = [list(wrapper(text)["input_ids"]) for text in texts] if backend else []
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise config.error(
            _PARAMS_KEY, f"{name} does not load with these ({cause}). Check them"
        ) from error
    if not backend or wrapper_ids != [encoding.ids for encoding in backend.encode_batch(texts)]:
        raise config.error(
            "processing.custom_tokenizer",
            f"{name} does not give the ids of a Hugging Face fast tokenizer that it holds. Save it "
            "as a tokenizer.json for huggingface_tokenizer, or use `mode: custom`",
        )
    tokenizer_config = {}
    for role in _ROLES:
        id = getattr(wrapper, f"{role}_token_id", None)
        if id is not None:
            tokenizer_config[f"{role}_token"] = backend.id_to_token(id)
    if template := getattr(wrapper, "chat_template", None):
        tokenizer_config["chat_template"] = template
    spec = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    return tokenizer_from(name, spec, tokenizer_config)


def _backend_of(wrapper: Any) -> Any:
    """Find the `tokenizers.Tokenizer` in an object, or in its attribute `tokenizer`."""
    for holder in (wrapper, getattr(wrapper, "tokenizer", None)):
        backend = getattr(holder, "backend_tokenizer", holder)
        if hasattr(backend, "to_str"):
            return backend
    return None
