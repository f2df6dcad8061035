"""Helpers for tests of marks: an independent reading of which tokens should be trained on."""

import functools

import tokenizers
from support import reference


def trained_in(corpus, index):
    """Say for each token of a document whether it is trained on."""
    return [
        span["trained"] for span in corpus.spans(index) for _ in range(span["stop"] - span["start"])
    ]


@functools.cache
def _untrimmed(folder):
    tokenizer = reference.__wrapped__(folder)
    tokenizer.post_processor = tokenizers.processors.Sequence([])
    return tokenizer


def oracle(corpus, parts):
    """Return the ids of the whole text, and for each whether it overlaps a trained part."""
    tokenizer = _untrimmed(corpus.tokenizer_path)
    flags = [is_trained for text, is_trained in parts for _ in text]
    encoding = tokenizer.encode("".join(text for text, _ in parts), add_special_tokens=False)
    return encoding.ids, [
        any(flags[start : max(stop, start + 1)]) for start, stop in encoding.offsets
    ]


def marked_text(corpus, index):
    """Decode a document, with « and » around what is trained on."""
    decode, ids = reference(corpus.tokenizer_path).decode, corpus[index].tolist()
    texts = (
        (decode(ids[s["start"] : s["stop"]], False), s["trained"]) for s in corpus.spans(index)
    )
    return "".join(f"«{text}»" if is_trained else text for text, is_trained in texts).replace(
        "»«", ""
    )


def row_texts(corpus, row, side=""):
    """Decode each piece of a row, with « and » around its targets."""
    decode, pieces = reference(corpus.tokenizer_path).decode, []
    names = ("input_ids", "labels", "position_ids", "attention_mask")
    for id, label, position, is_real in zip(
        *(row[side + name].tolist() for name in names), strict=True
    ):
        assert label in (id, -100)
        if is_real:
            pieces += [""] * (position == 0)
            pieces[-1] += decode([id], False) if label < 0 else f"«{decode([id], False)}»"
    return [piece.replace("»«", "") for piece in pieces]
