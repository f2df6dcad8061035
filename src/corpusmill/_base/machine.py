"""What this machine, or the container around us, has to offer."""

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
