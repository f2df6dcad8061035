"""Tokenizers that come without a tokenizer.json: as older files, or as objects in Python."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.errors import CorpusmillError, first_line, require
from corpusmill._base.files import cache_folder, read_bytes, write_bytes, write_json
from corpusmill._base.hashing import digest
from corpusmill._tokenize.canonical import Json

_USUAL_SPECIAL = re.compile(r"<(s|/s|pad|unk|mask|\|endoftext\|)>")


def is_bare_vocabulary(path: Path) -> bool:
    is_bpe = path.name == "vocab.json" or (path.name == "encoder.json" and _merges_beside(path))
    if not is_bpe and path.suffix not in (".txt", ".model", ".spm"):
        return False
    # A tokenizer.json may go by any name, and has one of these within its first keys.
    return not re.search(
        rb'"(added_tokens|pre_tokenizer|model)": ?[\[{n]', read_bytes(path, 0, 4096)
    )


def convert(name: str) -> tuple[Json, Json]:
    """Return the content of a tokenizer.json and of its tokenizer_config.json."""
    path = Path(name).expanduser()
    has_class = any((path / file).exists() for file in ("tokenizer_config.json", "config.json"))
    if path.is_dir() and not has_class:
        files = sorted(file for file in path.iterdir() if _is_vocabulary_by_name(file))
        if len(files) != 1:
            raise CorpusmillError(
                f"The tokenizer folder {name} has no tokenizer.json, and {len(files)} other "
                "vocabularies. Name a vocab.txt, a vocab.json or a SentencePiece model."
            )
        path = files[0]
    try:
        if path.is_file():
            return msgspec.json.decode(_from_file(path).to_str()), {}
        return _from_transformers(name)
    except CorpusmillError:
        raise
    except Exception as error:  # Each library and tokenizer class has errors of its own.
        raise CorpusmillError(
            f"{name} has no tokenizer that loads ({first_line(error)}). Check its files. One "
            "with a SentencePiece model needs: pip install sentencepiece protobuf"
        ) from None


def _is_vocabulary_by_name(path: Path) -> bool:
    return is_bare_vocabulary(path) and (path.suffix != ".txt" or path.name == "vocab.txt")


def _from_transformers(name: str) -> tuple[Json, Json]:
    transformers = require(
        "transformers", "train", f"The tokenizer {name}, with no tokenizer.json,"
    )
    repo, _, revision = (
        name.partition("@") if not Path(name).expanduser().exists() else (name, "", "")
    )
    auto = transformers.AutoTokenizer.from_pretrained(
        Path(repo).expanduser().as_posix(), revision=revision or None, trust_remote_code=False
    )
    # Without any file, `transformers` makes up a tokenizer of special tokens alone.
    if len(auto) <= len(auto.all_special_ids):
        raise ValueError("it has no vocabulary")
    text, config = _parts_of(auto)
    return msgspec.json.decode(text), config


def _parts_of(tokenizer: Any) -> tuple[str, Json]:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise CorpusmillError(
            "A tokenizer is a name, a path, or an object that Hugging Face `tokenizers` runs, and "
            f"this is a {type(tokenizer).__name__}. If it has a SentencePiece model, name that."
        )
    named = getattr(tokenizer, "special_tokens_map", {})
    config: Json = {key: token for key, token in named.items() if isinstance(token, str)}
    if template := getattr(tokenizer, "chat_template", None):
        config["chat_template"] = template
    return backend.to_str(), config


def store_object(tokenizer: Any) -> str:
    """Save a tokenizer object in the cache, under its content, and return that folder."""
    text, config = _parts_of(tokenizer)
    folder = cache_folder() / "tokenizers" / digest(text, config)
    write_json(folder / "tokenizer_config.json", config)
    write_bytes(folder / "tokenizer.json", text.encode())
    return str(folder)


def _from_file(path: Path) -> Any:
    if path.suffix in (".model", ".spm"):
        from corpusmill._tokenize.sentencepiece_models import from_sentencepiece

        return from_sentencepiece(read_bytes(path))
    if path.name == "merges.txt":
        path = path.with_name("vocab.json")
    return _byte_level_bpe(path) if path.suffix == ".json" else _wordpiece(path)


def _wordpiece(path: Path) -> Any:
    """A vocabulary without capitals or without accents was made from text without them."""
    from tokenizers import BertWordPieceTokenizer

    tokens = read_bytes(path).decode("utf-8-sig").removesuffix("\n").split("\n")
    vocabulary = {token.removesuffix("\r"): id for id, token in enumerate(tokens)}
    if not {"[UNK]", "[CLS]", "[SEP]"} <= vocabulary.keys():
        raise ValueError("BERT's vocabulary has [UNK], [CLS] and [SEP], each on a line")
    letters = {letter for token in vocabulary if not token.startswith("[") for letter in token}
    has_accents = any(unicodedata.normalize("NFD", letter) != letter for letter in letters)
    is_cased = any(letter.isupper() and letter.isascii() for letter in letters)
    strips_accents = not is_cased and not has_accents
    return BertWordPieceTokenizer(vocabulary, lowercase=not is_cased, strip_accents=strips_accents)


def _merges_beside(path: Path) -> Path | None:
    return next(filter(Path.is_file, map(path.with_name, ("merges.txt", "vocab.bpe"))), None)


def _byte_level_bpe(path: Path) -> Any:
    from tokenizers import ByteLevelBPETokenizer, processors

    vocabulary, merges = json.loads(read_bytes(path)), _merges_beside(path)
    if merges is None or "Ġ" not in vocabulary:
        raise ValueError("a vocab.json needs its merges.txt beside it, and must be of bytes")
    tokenizer = ByteLevelBPETokenizer(str(path), str(merges))
    tokenizer.add_special_tokens(list(filter(_USUAL_SPECIAL.fullmatch, vocabulary)))
    if {"<s>", "</s>", "<mask>"} <= vocabulary.keys():
        end, start = (("</s>", vocabulary["</s>"]), ("<s>", vocabulary["<s>"]))
        tokenizer.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=False)
    return tokenizer
