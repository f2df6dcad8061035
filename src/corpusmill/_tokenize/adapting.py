"""Edits to a tokenizer.json that let an engine load it and leave the ids as they should be."""

import string
from typing import Any

import msgspec

from corpusmill._tokenize.canonical import Json, model_kind, steps_of


def matched_tokens(spec: Json, parse_special: bool) -> list[Json]:
    """The added tokens that are looked for in a text."""
    return [token for token in spec["added_tokens"] if parse_special or not token.get("special")]


def is_greedy(token: Json) -> bool:
    """Whether an added token swallows the spaces beside it, or asks what stands there."""
    return any(token.get(flag) for flag in ("lstrip", "rstrip", "single_word"))


def fast_engine_json(spec: Json, parse_special: bool) -> bytes:
    """The fast engines have no switch for special tokens, so they are handed a file without."""
    if not parse_special and model_kind(spec["model"]) != "BPE":
        spec = hide_special_pieces(spec)
    spec = spec | {"added_tokens": matched_tokens(spec, parse_special)}
    if splits_digits(spec):
        spec = _with_digits_as_tokens(spec)
    return msgspec.json.encode(_with_all_bytes(spec) | {"post_processor": None})


def splits_digits(spec: Json) -> bool:
    """As SmolLM2's and StarCoder's tokenizers do, with a step that gigatoken lacks."""
    steps = steps_of(spec.get("pre_tokenizer"))
    kinds = [step["type"] for step in steps]
    return kinds == ["Digits", "ByteLevel"] and bool(steps[0].get("individual_digits"))


def _with_digits_as_tokens(spec: Json) -> Json:
    """An added token splits the text as that step does. Other numerals go to the reference."""
    vocab = spec["model"]["vocab"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    digits = [{"id": vocab[d], "content": d, **flags} for d in string.digits if d in vocab]
    splitter = steps_of(spec["pre_tokenizer"])[1]
    return spec | {"pre_tokenizer": splitter, "added_tokens": spec["added_tokens"] + digits}


def _with_all_bytes(spec: Json) -> Json:
    """gigatoken refuses a vocabulary that lacks a byte. A character that needs one of the stand-ins
    differs from the reference when it is first tried, so they never reach a corpus."""
    kinds = {step["type"] for step in steps_of(spec.get("pre_tokenizer"))}
    if "ByteLevel" not in kinds or model_kind(spec["model"]) != "BPE":
        return spec
    from tokenizers.pre_tokenizers import ByteLevel

    vocab = spec["model"]["vocab"]
    if not (missing := sorted(set(ByteLevel.alphabet()) - vocab.keys())):
        return spec
    first = 1 + max([*vocab.values(), *(token["id"] for token in spec["added_tokens"])])
    vocab = vocab | {piece: id for id, piece in enumerate(missing, start=first)}
    return spec | {"model": spec["model"] | {"vocab": vocab}}


def hide_special_pieces(spec: Json) -> Json:
    """XLM-R's and T5's `</s>` is also a vocabulary piece: rename those, so no text matches."""
    hidden = {
        token["content"]: f"\U0010fffe{token['id']}\U0010ffff"
        for token in spec["added_tokens"]
        if token.get("special") and len(token["content"]) > 1
    }
    model: dict[str, Any] = dict(spec["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [(hidden[e[0]], e[1]) if e[0] in hidden else e for e in model["vocab"]]
    else:
        model["vocab"] = {hidden.get(piece, piece): i for piece, i in model["vocab"].items()}
        model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
    added = [t | {"content": hidden.get(t["content"], t["content"])} for t in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added, "post_processor": None}
