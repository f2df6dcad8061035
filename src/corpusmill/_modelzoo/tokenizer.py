"""A configuration's tokenizer as a tokenizer.json, with the ids that end and pad a row."""

import json
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corpusmill._base.errors import CorpusmillError, first_line, require
from corpusmill._base.files import cache_folder
from corpusmill._base.hashing import digest
from corpusmill._modelzoo.config import Config
from corpusmill._shape.hook import load_object
from corpusmill._tokenize.hard_strings import hard_strings
from corpusmill._tokenize.locate import SlowTokenizerError
from corpusmill._tokenize.tokenizer import Tokenizer, load_tokenizer, tokenizer_from, vocabulary

_KEY = "processing.tokenizer_params"
_END_OF_TEXT = "<|endoftext|>"
# They change how the files are fetched or a batch is padded, not a text's ids.
_HARMLESS = {"trust_remote_code", "use_fast", "model_max_length", "clean_up_tokenization_spaces"}
_ROLES = ("bos", "eos", "pad", "unk", "mask", "cls", "sep")


@dataclass
class Vocabulary:
    tokenizer: Tokenizer
    folder: Path
    ids: dict[str, int]
    eos: int | None
    pad: int

    def piece(self, id: int | None) -> str:
        return next((piece for piece, its in self.ids.items() if its == id), "")


def vocabulary_of(config: Config) -> Vocabulary:
    processing, data = config.processing, config.dataset
    tokenizer = _load(config)
    ids = vocabulary(json.loads(tokenizer.json))
    if data.is_multimodal and data.image_token not in ids and data.register_special_image_token:
        tokenizer = tokenizer.with_tokens((data.image_token,))
        ids[data.image_token] = tokenizer.info.vocab_size - 1
    if data.is_multimodal and data.use_single_image_token and data.image_token not in ids:
        raise config.error(
            "dataset.image_token", "it is not in the vocabulary. Set register_special_image_token"
        )
    eos = tokenizer.info.roles.get("eos")
    pad = tokenizer.info.roles.get("pad", eos)
    if processing.eos_id is not None:
        eos = pad = processing.eos_id
    if processing.pad_id is not None:
        pad = processing.pad_id
        # ModelZoo also replaces an EOS of 0, which is a real token's id.
        eos = pad if eos is None else eos
    if pad is None:
        raise config.error(
            "processing.pad_id", "the tokenizer has no pad or EOS token. Give this key"
        )
    for key, id in (("eos_id", eos), ("pad_id", pad)):
        if (id or 0) >= (size := tokenizer.info.vocab_size):
            raise config.error(
                f"processing.{key}", f"the vocabulary has {size:,} ids. Give one of them"
            )
    folder = cache_folder() / "tokenizers" / digest(tokenizer.info.identity, tokenizer.config)
    tokenizer.save(folder)
    return Vocabulary(tokenizer, folder, ids, eos, pad)


def _load(config: Config) -> Tokenizer:
    name, params = config.processing.huggingface_tokenizer, config.processing.tokenizer_params
    if name and params.keys() <= _HARMLESS:
        with suppress(SlowTokenizerError):
            return load_tokenizer(name)
    if name:
        purpose = "A tokenizer with tokenizer_params, or without a tokenizer.json,"
        auto = require("transformers", "train", purpose).AutoTokenizer
        return _of_object(config, name, auto.from_pretrained, name, **params | {"use_fast": True})
    name = config.processing.custom_tokenizer or ""
    if name == "neoxtokenizer":
        return _neox(_file(config, "encoder_file"))
    if name == "gpt2tokenizer":
        return gpt2_from(*(str(_file(config, key)) for key in ("encoder_file", "vocab_file")))
    if ":" not in name and "." not in name:
        raise config.error(
            "processing.custom_tokenizer", "give gpt2tokenizer, neoxtokenizer or module:Class"
        )
    return _of_object(config, name, load_object(with_colon(name)), **params)


def with_colon(name: str) -> str:
    """ModelZoo's documentation also writes module.function."""
    return name if ":" in name else ":".join(name.rsplit(".", 1))


def _file(config: Config, key: str) -> Path:
    path = Path(str(config.processing.tokenizer_params.get(key, ""))).expanduser()
    if not path.is_file():
        raise config.error(
            f"{_KEY}.{key}", "this must name a file of the tokenizer. Check the path"
        )
    return path


def _neox(path: Path) -> Tokenizer:
    loaded = load_tokenizer(str(path))
    names = {"eos_token": _END_OF_TEXT, "pad_token": "<|padding|>"}
    return tokenizer_from("neoxtokenizer", json.loads(loaded.json), names)


def gpt2_from(vocab: str, merges: str) -> Tokenizer:
    import tokenizers

    try:
        made = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(vocab, merges))
    except Exception as error:  # the library raises the base class
        raise CorpusmillError(
            f"{vocab} and {merges} are no GPT-2 tokenizer ({first_line(error)}). "
            "Give the vocabulary's JSON as encoder_file, and the merges as vocab_file."
        ) from None
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer_from("gpt2tokenizer", json.loads(made.to_str()), {}, (_END_OF_TEXT,))


def _of_object(config: Config, name: str, make: Any, /, *args: Any, **params: Any) -> Tokenizer:
    """From an object that wraps a `tokenizers.Tokenizer` and gives its ids."""
    texts = [text.decode() for text in hard_strings(())[:9]]
    try:
        with redirect_stdout(sys.stderr):
            made = make(*args, **params)
            holders = (made, getattr(made, "tokenizer", None))
            inner = (getattr(holder, "backend_tokenizer", holder) for holder in holders)
            backend: Any = next((found for found in inner if hasattr(found, "to_str")), None)
            theirs = [list(made(text)["input_ids"]) for text in texts] if backend else []
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise config.error(
            _KEY, f"{name} does not load with these ({cause}). Check them"
        ) from error
    if not backend or theirs != [encoding.ids for encoding in backend.encode_batch(texts)]:
        raise config.error(
            "processing.custom_tokenizer",
            f"{name} does not give the ids of a Hugging Face fast tokenizer that it holds. Save it "
            "as a tokenizer.json for huggingface_tokenizer, or use `mode: custom`",
        )
    ids = {role: getattr(made, f"{role}_token_id", None) for role in _ROLES}
    names = {f"{role}_token": backend.id_to_token(id) for role, id in ids.items() if id is not None}
    if template := getattr(made, "chat_template", None):
        names["chat_template"] = template
    spec = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    return tokenizer_from(name, spec, names)
