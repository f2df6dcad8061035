import gc
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from real_gpu import DEVICE, IS_CPU, IS_TRIAL
from tiers import NO_HARDWARE
from torch.nn.attention import SDPBackend, sdpa_kernel

from corpusmill._device import devices

T4_MEMORY = 15_000_000_000


@pytest.fixture
def as_t4():
    """A later GPU passes for a T4: with fp16, without FlashAttention, and with its memory."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(devices, "is_sm80_or_later", return_value=False))
        stack.enter_context(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
        if not IS_TRIAL and (total := torch.cuda.mem_get_info()[1]) > 1.1 * T4_MEMORY:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(T4_MEMORY / total)
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
            stack.enter_context(mock.patch.object(torch.cuda, "mem_get_info", _memory_of_a_t4))
        yield


def _memory_of_a_t4(device=None):
    return T4_MEMORY - torch.cuda.memory_reserved(), T4_MEMORY


@pytest.fixture(params=["t4", "bf16"])
def precision(request):
    if request.param == "t4":
        request.getfixturevalue("as_t4")
        return "fp16"
    if not IS_CPU and not devices.is_sm80_or_later(torch.device(DEVICE)):
        pytest.skip(f"{NO_HARDWARE} this GPU has no bf16")
    return "bf16"


@pytest.fixture
def figure(request):
    """Note a measurement, to be printed at the end whether or not the test passes."""
    return lambda text: request.node.user_properties.append(("figure", text))


def pytest_terminal_summary(terminalreporter):
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            test = report.head_line.removeprefix("test_")
            for text in (text for name, text in report.user_properties if name == "figure"):
                terminalreporter.write_line(f"| {test} | {text} |")
