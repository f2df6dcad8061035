"""Ways to steer a run's choice of kernels. Other ranks must be able to import them."""

import os
from unittest import mock

import ranks
import torch

from corpusmill._model.kernels import attention
from corpusmill._model.kernels.attention import PIECEWISE
from corpusmill._parallel import distributed
from corpusmill._train.autotune import trials
from corpusmill._train.autotune.autotuner import Autotuner


def winning(name, error, old, new, is_expected):
    """Stand in for the race, so that no test depends on the clock."""
    return trials.Verdict(name, "quicker" if is_expected else "no quicker", "", error, 1.0, 0.01)


def trying(*kernels):
    """Have these kernels tried, and no others, however small the model and the run are."""

    def why_not(self, name, precision):
        return "" if name in kernels else "it is not this test's"

    return mock.patch.multiple(Autotuner, _why_not=why_not, has_trials=lambda self: True)


def with_kernels(kernels, call):
    with trying(*kernels), mock.patch.object(trials, "_race", winning):
        return call()


def raising(*args):
    raise RuntimeError("no kernel image is available")


def overlapping(call):
    with (
        mock.patch.object(distributed.DataParallel, "_overlaps", True),
        mock.patch.object(distributed, "_OVERLAPPED_NUMEL", 2000),
    ):
        return call()


def gathering_in_half(call):
    return ranks.patched(
        call, "corpusmill._parallel.distributed.FullySharded._gather_dtype", torch.bfloat16
    )


def wrong_on_rank_1(call):
    with mock.patch.dict(attention.ATTENTIONS, {PIECEWISE: raising} if ranks.rank() else {}):
        os.environ["CORPUSMILL_CACHE"] = os.path.abspath(f"cache-{ranks.rank()}")
        return call()
