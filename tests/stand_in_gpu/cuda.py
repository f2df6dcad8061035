"""Building and loading `device.cpp`, and having `torch.cuda` answer for it."""

import ctypes
import functools
import gc
import hashlib
import os
import subprocess
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers
from torch.utils import cpp_extension

from stand_in_gpu import attention

_SOURCE = Path(__file__).with_name("device.cpp")
_BUILT = _SOURCE.parents[2] / "build" / "stand-in-gpu"
_OnWait = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_device = torch.ops.stand_in_gpu


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int


T4 = Card("Tesla T4", (7, 5), 15_000_000_000)
H100 = Card("NVIDIA H100", (9, 0), 80_000_000_000)


class Wait(NamedTuple):
    """An operation for which the host would wait, and the nearest line outside torch."""

    operation: str
    file: str
    line: int


class Gpu:
    """A stand-in that is plugged in."""

    def __init__(self, card):
        self.card, self.waits, self.steps = card, [], 0
        self.is_sm80_or_later = card.capability >= (8, 0)
        self.half = "bf16" if self.is_sm80_or_later else "fp16"
        self._left_over = _device.allocated()  # Tensors of earlier tests may still be held.
        self._on_wait = _OnWait(self._note_wait)
        self.generator = torch.Generator("cuda")
        self.limit_memory(card.memory)

    def limit_memory(self, size):
        self._memory = size
        on_wait = ctypes.cast(self._on_wait, ctypes.c_void_p).value
        _device.plug_in(self._left_over + size, self.is_sm80_or_later, self.generator, on_wait)

    def allocated(self, device=None):
        return _device.allocated() - self._left_over

    def peak(self, device=None):
        return _device.peak() - self._left_over

    def reset_peak(self, device=None):
        _device.reset_peak()

    def free_and_total(self, device=None):
        return self._memory - self.allocated(), self._memory

    def _note_wait(self, operation):
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
        others = (torch.__path__[0], str(_SOURCE.parent))
        place = next(frame for frame in frames if not frame[0].startswith(others))
        self.waits.append(Wait(operation.decode(), *place))


@functools.cache
def _load():
    """Compile once for each source and torch, which takes about ten seconds."""
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{torch.__file__} {torch.__version__}".encode())
    library = _BUILT / f"{key.hexdigest()[:16]}.so"
    if not library.exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        own = library.with_suffix(f".{os.getpid()}")  # Another worker may be compiling too.
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-O1", _SOURCE]
        command += [f"-I{folder}" for folder in cpp_extension.include_paths()]
        command += [f"-L{folder}" for folder in cpp_extension.library_paths()]
        subprocess.run([*command, "-ltorch_cpu", "-lc10", "-o", own], check=True)
        own.replace(library)
    torch.ops.load_library(library)
    attention.register()


def _forget_what_was_found():
    for function in vars(transformers.utils.import_utils).values():
        if "cuda" in getattr(function, "__name__", "") and hasattr(function, "cache_clear"):
            function.cache_clear()


@contextmanager
def plugged_in(card):
    """Give this process a GPU for a while. Its children have none."""
    if torch.backends.cuda.is_built():
        pytest.skip("the stand-in GPU needs torch's CPU build")
    _load()
    gc.collect()
    gpu = Gpu(card)
    major, minor = card.capability
    properties = SimpleNamespace(name=card.name, major=major, minor=minor, total_memory=card.memory)
    properties.memory_clock_rate, properties.memory_bus_width = 5_000_000, 256  # Experts ask.
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_properties": properties,
        "is_bf16_supported": True,  # A T4 says so too, since torch emulates it.
        "is_current_stream_capturing": False,
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0),
        **dict.fromkeys(("set_device", "empty_cache"), None),
    }
    with (
        mock.patch.multiple(
            torch.cuda,
            **{name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()},
            _initialized=True,
            default_generators=(gpu.generator,),
            synchronize=torch.accelerator.synchronize,
            mem_get_info=gpu.free_and_total,
            memory_allocated=gpu.allocated,
            max_memory_allocated=gpu.peak,
            reset_peak_memory_stats=gpu.reset_peak,
        ),
        mock.patch.multiple(torch.cuda.random, device_count=lambda: 1, current_device=lambda: 0),
        # The backward pass then stays in this thread, where a wait can be traced to its line.
        torch.autograd.set_multithreading_enabled(False),
    ):
        _forget_what_was_found()
        try:
            yield gpu
        finally:
            _device.unplug()
            _forget_what_was_found()
