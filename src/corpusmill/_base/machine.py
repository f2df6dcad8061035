"""What this machine, or the container around us, has to offer, and tuning its allocator.

Text passes through in buffers of a megabyte, which glibc would hand back to the system and fault in
again page by page. That would be an eighth of the time of `prepare`. Only processes that are ours
alone are tuned: workers and the command line, never a caller's.
"""

import atexit
import gc
import math
import os
import sys
from contextlib import suppress
from pathlib import Path


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def memory() -> int:
    import psutil

    total = int(psutil.virtual_memory().total)
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return total


def resident() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def release_freed() -> None:
    """glibc keeps freed memory for itself unless asked."""
    if sys.platform == "linux":
        import ctypes

        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)


def release_large_at_once() -> None:
    """From now on. glibc would come to keep freed blocks of up to 32 MB, with gaps between."""
    set_malloc(-3, 1 << 20)  # M_MMAP_THRESHOLD


def set_malloc(number: int, value: int) -> None:
    """glibc's `mallopt`, where there is one."""
    if sys.platform == "linux":
        import ctypes

        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).mallopt(number, value)


# glibc's name for each, its number for `mallopt`, and the value.
_MALLOC = (
    ("trim_threshold", -1, 48 << 20),
    ("top_pad", -2, 8 << 20),
    ("mmap_threshold", -3, 8 << 20),
)


def worker_environment() -> dict[str, str]:
    """Huge pages can only be asked for before a process starts. The user's own settings win."""
    tunables = [f"glibc.malloc.{name}={value}" for name, _, value in _MALLOC]
    tunables += ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES", "")]
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables)), "OPENBLAS_NUM_THREADS": "1"}


def tune_this_process() -> None:
    """Before NumPy is imported, whose idle threads would spin."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # spares a last search through all objects
    if "GLIBC_TUNABLES" not in os.environ:
        for _, number, value in _MALLOC:
            set_malloc(number, value)
