"""What this machine, or the container around us, has to offer, and tuning its allocator.

Text passes through in buffers of a megabyte, which glibc would hand back to the system and fault in
again page by page. That would be an eighth of the time of `prepare`. Only processes that are ours
alone are tuned for good: workers and the command line. A caller's is tuned only while it trains.
"""

import atexit
import gc
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
# Each setting has its name among glibc's tunables, its number for `mallopt`, and our value.
_MALLOC = (
    ("trim_threshold", _M_TRIM_THRESHOLD, 48 << 20),
    ("top_pad", _M_TOP_PAD, 8 << 20),
    ("mmap_threshold", _M_MMAP_THRESHOLD, 8 << 20),
)


def has_amd_processor() -> bool:
    with suppress(OSError):
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def processor() -> str:
    """Name the processor, as closely as the system does."""
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def cores() -> int:
    """Count the cores that this process may use."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def memory() -> int:
    """Return the bytes of memory that the machine or container has in all."""
    import psutil

    total = int(psutil.virtual_memory().total)
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return total


def resident() -> int:
    """Return the bytes of memory that this process holds."""
    import psutil

    return int(psutil.Process().memory_info().rss)


def release_freed() -> None:
    """Hand freed memory back to the system, which glibc does only when asked."""
    if sys.platform == "linux":
        import ctypes

        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)


def release_large_at_once() -> None:
    """Free large blocks at once from now on. glibc would come to keep those of up to 32 MB."""
    _set_malloc(_M_MMAP_THRESHOLD, 1 << 20)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Have glibc reuse large blocks. Faulting tensors in again can be a third of a CPU's step."""
    _set_malloc(_M_MMAP_MAX, 0)
    _set_malloc(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # This is where glibc's own adjusting ends up, once a process has freed a large tensor.
        _set_malloc(_M_MMAP_MAX, 65536)
        _set_malloc(_M_MMAP_THRESHOLD, 32 << 20)
        _set_malloc(_M_TRIM_THRESHOLD, 64 << 20)
        release_freed()


def _set_malloc(number: int, value: int) -> None:
    """Call glibc's `mallopt`, where there is one."""
    if sys.platform == "linux":
        import ctypes

        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).mallopt(number, value)


def worker_environment() -> dict[str, str]:
    """Tune a worker by its environment, the only way to ask for huge pages. The user's own wins."""
    tunables = [f"glibc.malloc.{name}={value}" for name, _, value in _MALLOC]
    tunables += ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES", "")]
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables)), "OPENBLAS_NUM_THREADS": "1"}


def spare_full_collections() -> None:
    """At a command's start and end, they would spend two seconds on the libraries' objects."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def tune_this_process() -> None:
    """Call this before NumPy is imported, whose idle threads would spin."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)
    if "GLIBC_TUNABLES" not in os.environ:
        for _, number, value in _MALLOC:
            _set_malloc(number, value)
