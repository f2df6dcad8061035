"""Adapting a tokenizer to what an engine can load, without changing the ids that it should give.

The compiled engines lack some features of the reference. Each function here works around one such
gap, by editing a copy of the tokenizer.json or by doing a step in Python first.
"""

import string
import unicodedata
from collections.abc import Callable
from operator import methodcaller

import msgspec

from corpusmill._tokenize.canonical import (
    Json,
    is_byte_level,
    model_kind,
    plain_added_token,
    steps_of,
)


def matched_tokens(spec: Json, parse_special: bool) -> list[Json]:
    """Return the added tokens that are searched for in a text."""
    return [token for token in spec["added_tokens"] if parse_special or not token.get("special")]


def depends_on_neighbours(token: Json) -> bool:
    """Say whether an added token strips the spaces beside it, or matches only as a whole word."""
    return any(token.get(flag) for flag in ("lstrip", "rstrip", "single_word"))


def hide_special_tokens(spec: Json) -> Json:
    """Rename the special tokens, so that no text can produce their ids.

    Not searching for them is not enough: in XLM-R and T5, `</s>` is also in the model's vocabulary.
    """
    hidden = {
        token["content"]: f"\U0010fffe{token['id']}\U0010ffff"
        for token in spec["added_tokens"]
        if token.get("special") and len(token["content"]) > 1
    }
    model: Json = dict(spec["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [
            (hidden[entry[0]], entry[1]) if entry[0] in hidden else entry
            for entry in model["vocab"]
        ]
    else:
        model["vocab"] = {hidden.get(token, token): id for token, id in model["vocab"].items()}
        model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
    added = [t | {"content": hidden.get(t["content"], t["content"])} for t in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added, "post_processor": None}


def compiled_engine_json(spec: Json, parse_special: bool) -> bytes:
    """Return the tokenizer.json to give to a compiled engine.

    These engines cannot be told to treat special tokens as text, so such tokens are left out.
    """
    if not parse_special and model_kind(spec["model"]) != "BPE":
        spec = hide_special_tokens(spec)
    spec = spec | {"added_tokens": matched_tokens(spec, parse_special)}
    if prepends_space(spec) and not spec["added_tokens"]:
        # With no added token to come after, ByteLevel's own option does the same.
        byte_level = steps_of(spec["pre_tokenizer"])[1]
        spec = spec | {"pre_tokenizer": byte_level | {"add_prefix_space": True}}
    if splits_digits(spec):
        spec = _with_digits_as_added_tokens(spec)
    return msgspec.json.encode(_with_all_bytes(spec) | {"post_processor": None})


def prepends_space(spec: Json) -> bool:
    """Say whether this is a byte-level BPE of --prefix-space."""
    steps = steps_of(spec.get("pre_tokenizer"))
    if [step["type"] for step in steps] != ["Metaspace", "ByteLevel"]:
        return False
    return [steps[0].get(x) for x in ("replacement", "prepend_scheme", "split")] == [
        " ",
        "first",
        False,
    ]


def splits_digits(spec: Json) -> bool:
    """Say whether the pre-tokenizer isolates each digit, as SmolLM2's and StarCoder's do."""
    steps = steps_of(spec.get("pre_tokenizer"))
    kinds = [step["type"] for step in steps]
    return kinds == ["Digits", "ByteLevel"] and bool(steps[0].get("individual_digits"))


def _with_digits_as_added_tokens(spec: Json) -> Json:
    """Replace the Digits step, which gigatoken lacks, with added tokens that split a text alike.

    This covers 0 to 9. `CheckedEngine` sends texts with other numerals to the reference.
    """
    vocab = spec["model"]["vocab"]
    digits = [plain_added_token(vocab[d], d, special=False) for d in string.digits if d in vocab]
    _, byte_level = steps_of(spec["pre_tokenizer"])
    return spec | {"pre_tokenizer": byte_level, "added_tokens": spec["added_tokens"] + digits}


def _with_all_bytes(spec: Json) -> Json:
    """Give new ids to the bytes that the vocabulary lacks, since gigatoken refuses it otherwise.

    These ids never reach a corpus: a character that needs one fails its check when it is first met.
    """
    if not is_byte_level(spec) or model_kind(spec["model"]) != "BPE":
        return spec
    from tokenizers.pre_tokenizers import ByteLevel

    vocab = spec["model"]["vocab"]
    missing = sorted(set(ByteLevel.alphabet()) - vocab.keys())
    if not missing:
        return spec
    first_free = 1 + max([*vocab.values(), *(token["id"] for token in spec["added_tokens"])])
    vocab = vocab | {token: id for id, token in enumerate(missing, start=first_free)}
    return spec | {"model": spec["model"] | {"vocab": vocab}}


def split_normalizer(spec: Json) -> tuple[Callable[[bytes], bytes] | None, Json | None]:
    """Split the normalizer into a Python function to run first and the steps left to the engine.

    The function does every step up to the last that the engine lacks, such as those of Turkish
    lower-casing. It is None if the engine lacks none, or if Python cannot do one of them.

    Python's string methods are several times as fast as the reference's. Where their Unicode tables
    differ, the check of each new character finds it.
    """
    steps = steps_of(spec.get("normalizer"))
    if model_kind(spec["model"]) == "WordPiece":
        unsupported = {"Replace"}
    elif is_byte_level(spec):
        unsupported = {"Replace", "Lowercase"}
    else:
        unsupported = set()
    count = max((n for n, step in enumerate(steps, 1) if step["type"] in unsupported), default=0)
    functions = list(filter(None, map(_step_in_python, steps[:count])))
    if not count or len(functions) < count:
        return None, spec.get("normalizer")

    def normalize(data: bytes) -> bytes:
        text = data.decode()
        for function in functions:
            text = function(text)
        return text.encode()

    rest = steps[count:]
    return normalize, {"type": "Sequence", "normalizers": rest} if rest else None


def _step_in_python(step: Json) -> Callable[[str], str] | None:
    if step["type"] == "Replace" and step["pattern"].get("String"):
        return methodcaller("replace", step["pattern"]["String"], step["content"])
    return {"NFC": _nfc, "Lowercase": _lowercase}.get(step["type"])


def _nfc(text: str) -> str:
    """Python composes pairs that the reference does not know, so it only finds texts to skip."""
    if unicodedata.is_normalized("NFC", text):
        return text
    from tokenizers.normalizers import NFC

    return str(NFC().normalize_str(text))


def _lowercase(text: str) -> str:
    """Python lowers a sigma at the end of a word to ς, but the reference always gives σ."""
    return text.replace("Σ", "σ").lower()
