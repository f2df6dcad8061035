"""Many passes over a small corpus: how many still help, and what keeps them from doing harm.

benchmarks/README.md has the measurements, under "Passes". Without regularization, a tiny GPT-2's
loss rose after 4 passes, and a tiny BERT gained only 1.5% beyond 26.
"""

import math
from typing import NamedTuple

_HARMLESS_PASSES, _USEFUL_PASSES, _USEFUL_REGULARIZED_PASSES = 2, 4, 20
_MASKED_FACTOR = 6.5  # A masked model predicts other tokens in each pass, and bears so many more.
# These suit the most passes that help. A weight decays by about this share in each pass.
_DROPOUT, _DECAY_PER_PASS = 0.1, 0.45
_MOST_STRENGTH, _MOST_WEIGHT_DECAY = 1.5, 3.0


class Regularization(NamedTuple):
    dropout: float
    weight_decay: float


def useful_passes(row_objective: str, regularized_for: float = 0) -> int:
    """More passes gain little, and then do harm. A run bears twice those it is regularized for."""
    factor = _MASKED_FACTOR if row_objective == "mlm" else 1
    least, most = factor * _USEFUL_PASSES, factor * _USEFUL_REGULARIZED_PASSES
    return round(max(least, min(most, 2 * regularized_for)))


def regularization(
    passes: float, is_masked: bool, weights_per_token: float, lr_per_pass: float
) -> Regularization:
    """`lr_per_pass` is the learning rate times the steps of a pass, which weight decay acts by.

    A model with fewer weights in its layers than the text has tokens can learn less of it by heart.
    """
    excess = max(1, passes / (_MASKED_FACTOR if is_masked else 1) / _HARMLESS_PASSES)
    strength = min(_MOST_STRENGTH, math.log(excess, _USEFUL_REGULARIZED_PASSES / _HARMLESS_PASSES))
    strength *= math.sqrt(min(1, weights_per_token))
    weight_decay = min(strength * _DECAY_PER_PASS / lr_per_pass, strength * _MOST_WEIGHT_DECAY)
    return Regularization(round(strength * _DROPOUT, 2), round(weight_decay, 2))
