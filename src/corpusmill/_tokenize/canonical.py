"""Reading a tokenizer.json, and reducing it to a canonical form that holds what decides the ids.

Throughout this package, `spec` is a parsed tokenizer.json. Versions of `tokenizers` save one
tokenizer in different ways. All of them have the same canonical form, and so the same digest.
"""

from typing import Any

from corpusmill._base.units import plural

Json = dict[str, Any]

# This is white space as Unicode and `tokenizers` define it. Python's `isspace` accepts four more.
WHITE_SPACE = "".join(
    c for c in map(chr, range(0x3001)) if c.isspace() and not "\x1c" <= c <= "\x1f"
)

# These settings change no id: two affect only offsets and decoding, and dropout is always off.
_IGNORED = {"trim_offsets", "str_rep", "dropout"}
# Older files leave these settings out, and newer ones spell out that they are true.
_TRUE_BY_DEFAULT = {"use_regex", "split"}


def model_kind(model: Json) -> str:
    """Return "BPE", "WordPiece", "Unigram" or "WordLevel", also for old files that name no type."""
    if "type" in model:
        return str(model["type"])
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "continuing_subword_prefix" in model else "WordLevel"


def steps_of(step: Json | None) -> list[Json]:
    """Flatten a normalizer or pre-tokenizer into the list of its steps."""
    if step and step.get("type") == "Sequence":
        return [leaf for child in _children(step) for leaf in steps_of(child)]
    return [step] if step else []


def _children(sequence: Json) -> list[Json]:
    return sequence.get("normalizers") or sequence.get("pretokenizers") or []


def is_byte_level(spec: Json) -> bool:
    """Say whether the tokenizer works on bytes, as GPT-2's does, and not on characters."""
    return any(step["type"] == "ByteLevel" for step in steps_of(spec.get("pre_tokenizer")))


def plain_added_token(id: int, content: str, special: bool) -> Json:
    """Make an entry of `added_tokens` that matches its exact text and nothing around it."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, **flags, "special": special}


def canonical(spec: Json) -> Json:
    """Return the canonical form. Its digest is in every chunk's key, so it must never change."""
    model = spec["model"]
    vocab, kind = model["vocab"], model_kind(model)
    options = {
        name: value
        for name, value in model.items()
        if name not in {"vocab", "merges", "type"} | _IGNORED
        and value is not False
        and value not in (None, "")
    }
    merges = [m if isinstance(m, str) else " ".join(m) for m in model.get("merges", ())]
    normalizer = _canonical_step(spec.get("normalizer"))
    added = {
        token["content"]: [
            token["id"],
            *(bool(token.get(name)) for name in ("special", "single_word", "lstrip", "rstrip")),
            bool(normalizer and token.get("normalized")),
        ]
        for token in spec.get("added_tokens") or ()
    }
    if kind == "Unigram":
        # JSON libraries disagree on a float's last digit.
        vocab = [(token, round(float(score), 9)) for token, score in vocab]
    return {
        "model": [kind, options],
        "vocabulary": vocab,
        "merges": merges,
        "added tokens": added,
        "normalizer": normalizer,
        "pre-tokenizer": _canonical_step(spec.get("pre_tokenizer")),
    }


def _canonical_step(step: Any) -> Any:
    """Return a normalizer or pre-tokenizer in its newest spelling, without default values."""
    if isinstance(step, list):
        return [_canonical_step(child) for child in step]
    if not isinstance(step, dict):
        return step
    step = dict(step)
    if step.get("type") == "Sequence":
        children = _canonical_step(_children(step))
        return children[0] if len(children) == 1 else children or None
    if step.get("type") == "Metaspace":
        prepends = step.pop("add_prefix_space", True)
        step.setdefault("prepend_scheme", "always" if prepends else "never")
    if step.get("type") == "BertNormalizer" and step.get("strip_accents") is None:
        step["strip_accents"] = step.get("lowercase", True)
    return {
        name: _canonical_step(value)
        for name, value in step.items()
        if name not in _IGNORED and not _is_default(name, value)
    }


def _is_default(name: str, value: Any) -> bool:
    default = name in _TRUE_BY_DEFAULT
    return value is None or value is default


def differences(old: Json, new: Json) -> list[str]:
    """Describe how two parsed tokenizer.json files differ, in phrases for the user."""
    old, new = canonical(old), canonical(new)
    old_size, new_size = len(old["vocabulary"]), len(new["vocabulary"])
    if old_size != new_size:
        return [f"a vocabulary of {new_size:,} entries instead of {old_size:,}"]
    phrases = []
    for part, after in new.items():
        before = old[part]
        if before == after:
            continue
        if part == "added tokens":
            changed = [name for name in before | after if before.get(name) != after.get(name)]
            phrases.append(plural(len(changed), "added token"))
        elif part == "merges":
            count = len(set(before) - set(after)) or len(set(after) - set(before))
            phrases.append(f"{plural(count, 'merge')} changed" if count else "the order of merges")
        else:
            phrases.append(f"another {part}")
    return phrases
