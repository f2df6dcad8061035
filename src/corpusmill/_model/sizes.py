"""The four sizes. One setting gives the shape of the model and sound values for the rest."""

from typing import NamedTuple


class Size(NamedTuple):
    """A model's shape, and the training defaults that suit it."""

    name: str
    layers: int
    width: int
    heads: int
    seq_len: int
    long_seq_len: int  # Longformer and BigBird use this length.
    tokens_per_step: int
    lr: float
    warmup_steps: int
    vocab_size: int  # `pretrain` trains a tokenizer of this size.


SIZES = {
    size.name: size
    for size in (
        Size("tiny", 2, 128, 4, 128, 512, 1 << 12, 3e-3, 20, 8192),
        Size("small", 6, 512, 8, 512, 2048, 1 << 15, 8e-4, 300, 32000),
        Size("base", 12, 768, 12, 1024, 4096, 1 << 17, 5e-4, 1000, 32000),
        Size("large", 24, 1024, 16, 1024, 4096, 1 << 18, 2.5e-4, 2000, 50000),
    )
}


def nearest_size(width: int) -> Size:
    """Return the size whose defaults suit a model that came with its own configuration."""
    return next((size for size in SIZES.values() if width <= size.width), SIZES["large"])
