"""Means with standard errors, also of the difference between two models on the same data."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_NOISE = 2  # A difference below so many standard errors may well be luck.
_FEWEST_UNITS = 6  # Luck gets five pairs all right, or all wrong, once in 16 times.
_JACKKNIFE_GROUPS = 50


class Estimate(NamedTuple):
    """A value, and what each unit of the data adds to its error.

    A unit is an example or a block of a text. Two models find the same units hard, so the
    error of their difference is usually well below that of either value.
    """

    value: float
    residuals: Floats

    @classmethod
    def ratio(cls, totals: NDArray[Any], sizes: NDArray[Any]) -> "Estimate":
        """Estimate the sum of the totals over the sum of the sizes, such as nats over bytes."""
        value = float(totals.sum() / sizes.sum())
        return cls(value, (totals - value * sizes) / sizes.sum())

    @classmethod
    def mean(cls, values: NDArray[Any]) -> "Estimate":
        return cls.ratio(values, np.ones(len(values)))

    @classmethod
    def jackknife(cls, statistic: Callable[[NDArray[np.bool_]], float], count: int) -> "Estimate":
        """Estimate any statistic, which is given a mask of the `count` items to go by.

        The groups are the same for every model, so that differences are paired.
        """
        groups = min(count, _JACKKNIFE_GROUPS)
        group_of = np.arange(count) % groups
        without = np.array([statistic(group_of != group) for group in range(groups)])
        return cls(statistic(group_of >= 0), (without.mean() - without) * (groups - 1) / groups)

    @property
    def has_enough_units(self) -> bool:
        return len(self.residuals) >= _FEWEST_UNITS

    @property
    def is_clear(self) -> bool:
        """Whether it is above zero by more than luck would give."""
        return self.value > _NOISE * self.standard_error and self.has_enough_units

    @property
    def standard_error(self) -> float:
        units = len(self.residuals)
        return math.sqrt(float(np.square(self.residuals).sum()) * units / max(1, units - 1))

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.residuals * factor)

    def minus(self, other: "Estimate") -> "Estimate":
        """Both must be of the same units."""
        return Estimate(self.value - other.value, self.residuals - other.residuals)


def shortfall(gap: Estimate, other: str) -> list[str]:
    """Return a caveat for a score that does not clearly beat the other one by this gap."""
    if gap.is_clear:
        return []
    return [f"That is {'worse' if gap.times(-1).is_clear else 'not clearly better'} than {other}."]
