"""Settings for a process that is ours alone: a worker, or the command line, never a caller's.

Text passes through in buffers of a megabyte, which glibc would hand back to the system and fault in
again page by page. That was an eighth of the time of `prepare`.
"""

import atexit
import gc
import os

from corpusmill._base.machine import set_malloc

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
