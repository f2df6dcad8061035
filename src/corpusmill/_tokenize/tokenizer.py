"""A tokenizer as content: its files, its digest, and the ids of its special tokens."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.errors import CorpusmillError, DamagedError, first_line
from corpusmill._base.files import Location, display_path, read_bytes, write_bytes, write_json
from corpusmill._base.hashing import digest
from corpusmill._tokenize.canonical import Json, canonical, model_kind
from corpusmill._tokenize.locate import locate

# The classic tokenizers name their special tokens only in transformers' source code.
_USUAL_NAMES = {
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]", "<|endoftext|>"),
    "eos": ("</s>", "<|end_of_text|>", "<eos>", "[EOS]", "<|eos|>", "<|endoftext|>"),
    "pad": ("<pad>", "[PAD]", "<|pad|>"),
    "mask": ("<mask>", "[MASK]", "<|mask|>"),
    "unk": ("<unk>", "[UNK]", "<|unk|>"),
    "cls": ("[CLS]",),
    "sep": ("[SEP]",),
}


class TokenizerInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    kind: str
    digest: str  # of what decides a text's ids
    vocab_size: int
    roles: dict[str, int]  # "eos", "pad", "mask" and so on
    prefix: list[int]  # what the tokenizer puts around a text
    suffix: list[int]
    special: list[int]
    added: list[str]  # by --add-token
    chat: str = ""  # the digest of a --chat-template

    @property
    def eos(self) -> int | None:
        return self.roles.get("eos", self.suffix[-1] if self.suffix else self.roles.get("sep"))

    def lacks_eos(self) -> CorpusmillError:
        return CorpusmillError(
            f"The tokenizer {self.name} has no token to end a document with. "
            'Prepare the corpus with --add-token "<|endoftext|>".'
        )

    @property
    def pad(self) -> int:
        return self.roles.get("pad", self.eos or 0)

    @property
    def identity(self) -> str:
        """A digest of all that decides rows, which is more than decides ids."""
        framing = (self.eos, self.pad, self.roles.get("mask"), self.prefix, self.suffix)
        return digest(self.digest, framing)


@dataclass(frozen=True)
class Tokenizer:
    info: TokenizerInfo
    json: bytes
    config: Json

    def save(self, folder: Location) -> None:
        """Write a folder from which `AutoTokenizer` gives the same ids."""
        write_json(folder / "tokenizer_config.json", self.config)
        write_bytes(folder / "tokenizer.json", self.json)

    def with_chat_template(self, template: str) -> "Tokenizer":
        info = msgspec.structs.replace(self.info, chat=digest(template))
        return Tokenizer(info, self.json, self.config | {"chat_template": template})

    def with_tokens(self, tokens: tuple[str, ...]) -> "Tokenizer":
        """With more special tokens, after all the others."""
        spec = msgspec.json.decode(self.json)
        grown = tokenizer_from(self.info.name, spec, self.config, (*self.info.added, *tokens))
        return Tokenizer(
            msgspec.structs.replace(grown.info, chat=self.info.chat), grown.json, grown.config
        )

    def for_prompts(self) -> "Tokenizer":
        """Without the EOS after a text, which would tell a causal model that all is said."""
        if not self.info.suffix:
            return self
        from tokenizers import Tokenizer as Reference
        from tokenizers.processors import TemplateProcessing

        reference = Reference.from_buffer(self.json)
        opening = [(reference.id_to_token(id), id) for id in self.info.prefix]
        single = [*(token for token, _ in opening), "$A"]
        reference.post_processor = TemplateProcessing(single, [*single, "$B"], opening)
        config = self.config | {"eos_token": reference.id_to_token(self.info.eos or 0)}
        return tokenizer_from(self.info.name, msgspec.json.decode(reference.to_str()), config)


def load_tokenizer(name: str, add_tokens: tuple[str, ...] = ()) -> Tokenizer:
    path = locate(name)
    try:
        spec = _read_json(path)
        spec.update(truncation=None, padding=None, added_tokens=spec.get("added_tokens") or [])
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        return tokenizer_from(name, spec, _read_config(path.parent), add_tokens)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorpusmillError(
            f"{display_path(path)} is not a whole Hugging Face tokenizer ({type(error).__name__}: "
            f"{first_line(error)}). Give a tokenizer.json, or the folder that holds one."
        ) from None


def load_stored(folder: Path, info: TokenizerInfo) -> Tokenizer:
    """The copy inside a corpus, checked against its manifest."""
    try:
        stored = load_tokenizer(str(folder / "tokenizer.json"))
    except CorpusmillError:
        stored = None
    if stored is None or stored.info.identity != info.identity:
        raise DamagedError(
            f"The tokenizer in {display_path(folder)} is missing or altered. "
            "Run the same `corpusmill prepare` again to restore it."
        )
    return Tokenizer(info, stored.json, stored.config)


def _read_json(path: Path) -> Json:
    return msgspec.json.decode(read_bytes(path).removeprefix(b"\xef\xbb\xbf"), type=Json)


def _read_config(folder: Path) -> Json:
    config: Json = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / file).is_file():
            config |= {key: v for key, v in _read_json(folder / file).items() if v is not None}
    if (template := folder / "chat_template.jinja").is_file():
        config["chat_template"] = read_bytes(template).decode()
    return config


def vocabulary(spec: Json) -> dict[str, int]:
    vocab = spec["model"]["vocab"]
    ids = {p: i for i, (p, _) in enumerate(vocab)} if isinstance(vocab, list) else dict(vocab)
    return ids | {token["content"]: token["id"] for token in spec["added_tokens"]}


def tokenizer_from(
    name: str, spec: Json, config: Json, add_tokens: tuple[str, ...] = ()
) -> Tokenizer:
    ids = vocabulary(spec)
    added = {token["content"]: token for token in spec["added_tokens"]}
    free = count(max(ids.values()) + 1)
    for content in add_tokens:
        if not content.strip():
            raise CorpusmillError("--add-token cannot be blank. Give a name such as <|sep|>.")
        if content not in added:
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            ids[content] = ids[content] if content in ids else next(free)
            added[content] = {"id": ids[content], "content": content, **flags, "special": True}
        added[content]["special"] = True
    spec["added_tokens"] = list(added.values())

    roles = {}
    for role, usual in _USUAL_NAMES.items():
        named: Any = config.get(f"{role}_token")
        named = named.get("content") if isinstance(named, dict) else named
        candidates = [named] if named in ids else [token for token in usual if token in added]
        if candidates:
            roles[role] = candidates[0]
    prefix, suffix = _framing(spec.get("post_processor"))
    special = {token["id"] for token in added.values() if token.get("special")}
    info = TokenizerInfo(
        name=name,
        kind=model_kind(spec["model"]),
        digest=digest(canonical(spec)),
        vocab_size=max(ids.values()) + 1,
        roles={role: ids[token] for role, token in roles.items()},
        prefix=prefix,
        suffix=suffix,
        special=sorted(special),
        added=list(add_tokens),
    )
    # The generic class takes tokenizer.json as it is; a model's own class may rebuild parts of it.
    saved: Json = {"tokenizer_class": "PreTrainedTokenizerFast"}
    saved |= {f"{role}_token": token for role, token in roles.items()}
    saved["model_input_names"] = ["input_ids", "attention_mask"]
    if "chat_template" in config:
        saved["chat_template"] = config["chat_template"]
    return Tokenizer(info, msgspec.json.encode(spec), saved)


def _framing(processor: Json | None) -> tuple[list[int], list[int]]:
    """The ids that a post-processor puts before and after a single text."""
    sides: tuple[list[int], list[int]] = ([], [])
    if not processor:
        return sides
    for inner in processor.get("processors", ()):
        before, after = _framing(inner)
        sides = (before + sides[0], sides[1] + after)
    if "cls" in processor:
        return [processor["cls"][1]], [processor["sep"][1]]
    side = sides[0]
    for item in processor.get("single", ()):
        if "Sequence" in item:
            side = sides[1]
        else:
            side += processor["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return sides
