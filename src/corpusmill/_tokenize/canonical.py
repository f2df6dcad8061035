"""What in a tokenizer.json decides the ids, in a form that saving it again leaves alone."""

from typing import Any

from corpusmill._base.units import plural

Json = dict[str, Any]

# Unicode's, which `tokenizers` goes by. Python's `isspace` takes four more.
WHITE_SPACE = "".join(
    c for c in map(chr, range(0x3001)) if c.isspace() and not "\x1c" <= c <= "\x1f"
)

# Only offsets and decoding depend on these.
_IGNORED = {"trim_offsets", "str_rep", "dropout"}
# Settings that older files leave out and newer ones spell out.
_TRUE_BY_DEFAULT = {"use_regex", "split"}


def model_kind(model: Json) -> str:
    """Older files have no `type`."""
    if "type" in model:
        return str(model["type"])
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "continuing_subword_prefix" in model else "WordLevel"


def steps_of(step: Json | None) -> list[Json]:
    """A normalizer's or pre-tokenizer's steps, in order."""
    if step and step.get("type") == "Sequence":
        inner = step.get("normalizers") or step.get("pretokenizers") or []
        return [found for each in inner for found in steps_of(each)]
    return [step] if step else []


def _step(step: Any) -> Any:
    """A normalizer or pre-tokenizer without its defaults."""
    if isinstance(step, list):
        return [_step(inner) for inner in step]
    if not isinstance(step, dict):
        return step
    step = dict(step)
    if step.get("type") == "Sequence":
        inner = _step(step.get("normalizers") or step.get("pretokenizers") or [])
        return inner[0] if len(inner) == 1 else inner or None
    if step.get("type") == "Metaspace":
        prepends = step.pop("add_prefix_space", True)
        step.setdefault("prepend_scheme", "always" if prepends else "never")
    if step.get("type") == "BertNormalizer" and step.get("strip_accents") is None:
        step["strip_accents"] = step.get("lowercase", True)
    return {
        name: _step(value)
        for name, value in step.items()
        if name not in _IGNORED and value is not None and value is not (name in _TRUE_BY_DEFAULT)
    }


def canonical(spec: Json) -> Json:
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
    normalizer = _step(spec.get("normalizer"))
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
        vocab = [(piece, round(float(score), 9)) for piece, score in vocab]
    return {
        "model": [kind, options],
        "vocabulary": vocab,
        "merges": merges,
        "added tokens": added,
        "normalizer": normalizer,
        "pre-tokenizer": _step(spec.get("pre_tokenizer")),
    }


def differences(old: Json, new: Json) -> list[str]:
    """How two tokenizer.json files differ, in plain words."""
    old, new = canonical(old), canonical(new)
    sizes = len(old["vocabulary"]), len(new["vocabulary"])
    if sizes[0] != sizes[1]:
        return [f"a vocabulary of {sizes[1]:,} entries instead of {sizes[0]:,}"]
    found = []
    for part in (part for part in new if old[part] != new[part]):
        before, after = old[part], new[part]
        if part == "added tokens":
            changed = [name for name in before | after if before.get(name) != after.get(name)]
            found.append(plural(len(changed), "added token"))
        elif part == "merges":
            count = len(set(before) - set(after)) or len(set(after) - set(before))
            found.append(f"{plural(count, 'merge')} changed" if count else "the order of merges")
        else:
            found.append(f"another {part}")
    return found
