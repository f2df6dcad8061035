"""What the tests in gpu/ share. `make gpu` names their device."""

import os

import pytest
import torch
from tiers import NO_HARDWARE

DEVICE = os.environ.get("CORPUSMILL_TEST_DEVICE")
IS_CPU = DEVICE == "cpu"
# Without a real GPU, the tests are only tried, on a small scale.
IS_TRIAL = IS_CPU or not torch.backends.cuda.is_built()
MARKS = [
    pytest.mark.medium,
    pytest.mark.skipif(not DEVICE, reason=f"{NO_HARDWARE} `make gpu` runs these on a GPU"),
]
