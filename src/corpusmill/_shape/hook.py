"""A user's function from a record to a document. It counts by the content of its source file."""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.files import read_bytes
from corpusmill._shape.records import BadRecordError

HOOK_FAILED = "hook-failed"


def _locate(hook: str) -> tuple[Path, str, str]:
    """The source file, the module's name and the function's."""
    where, _, function = hook.rpartition(":")
    if not where or not function.isidentifier():
        raise CorpusmillError(
            f"{hook} names no function. Write module:function or file.py:function."
        )
    path, module = Path(where).expanduser(), Path(where).stem
    if not where.endswith(".py"):
        path, module = Path(*where.split(".")).with_suffix(".py"), where
        try:
            if not path.is_file() and (spec := importlib.util.find_spec(where)) and spec.origin:
                path = Path(spec.origin)
        except (ImportError, ValueError):
            pass
    if not path.is_file():
        raise CorpusmillError(f"The hook's source {where} was not found from {os.getcwd()}.")
    return path.absolute(), module, function


def hook_digest(hook: str) -> str:
    path, _, function = _locate(hook)
    return f"{function}:{xxhash.xxh3_128_hexdigest(read_bytes(path))}"


@contextmanager
def _beside(path: Path) -> Iterator[None]:
    """A hook can import the files next to it, and what it prints stays out of --json."""
    sys.path.insert(0, folder := str(path.parent))
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.path.remove(folder)


def load_object(hook: str) -> Any:
    path, name, function_name = _locate(hook)
    # Run from source: a module imported earlier, or its cached bytecode, may be stale.
    module = ModuleType(f"{name}_as_hook")
    module.__file__, module.__package__ = str(path), name.rpartition(".")[0]
    sys.modules[module.__name__] = module
    try:
        with _beside(path):
            exec(compile(read_bytes(path), path, "exec"), module.__dict__)
        return getattr(module, function_name)
    except (Exception, SystemExit) as error:
        raise CorpusmillError(
            f"The hook {hook} does not load ({type(error).__name__}: {first_line(error)}). "
            f"Mend {path}."
        ) from error


def load_hook(hook: str, arguments: dict[str, Any]) -> Callable[[Any], Any]:
    function, path = load_object(hook), _locate(hook)[0]

    def call(record: Any) -> Any:
        try:
            with _beside(path):
                result = function(record, **arguments)
                return list(result) if isinstance(result, Iterator) else result
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise BadRecordError(HOOK_FAILED, f"the hook raised {cause}. Mend the hook") from None

    return call
