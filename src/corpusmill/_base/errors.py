"""The one error that users see. Its message gives the cause, the place and the next step."""

import errno
import importlib
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import TypeVar

from corpusmill._base.redaction import redacted

T = TypeVar("T")


class CorpusmillError(Exception):
    """Raised for what the user can put right, such as bad input, a wrong setting or a full disk.

    `add_flags` are the words that would put the call right, if there is no doubt of them. They
    follow `message` in the error's text, and the command line shows them in the whole command.
    """

    def __init__(self, message: str, add_flags: Sequence[str] = ()) -> None:
        self.message, self.add_flags = redacted(message), tuple(add_flags)
        advice = f"\n  Add: {shlex.join(add_flags)}" if add_flags else ""
        super().__init__(self.message + advice)


class DamagedError(CorpusmillError):
    """A stored file is missing, cut short or altered."""


class NothingLeftError(CorpusmillError):
    """No document would be kept. Of a larger sample of the input, some might."""


class UnreachableError(CorpusmillError):
    """A remote input gave no answer, so nothing is known of it."""


_NEXT_STEP = {
    errno.ENOSPC: "Free some space (`corpusmill cache prune` may help) and run the same command",
    errno.EDQUOT: "Free some space (on Google Drive, empty the bin) and run the same command",
    errno.EFBIG: "Use a disk that takes larger files",
    errno.EACCES: "Check the permissions or credentials, or choose another place",
    errno.EROFS: "Choose a place that can be written to",
    errno.ESTALE: "Run the same command again",
    errno.EHOSTUNREACH: "Check the address and the connection, then run the same command",
}


@contextmanager
def explain_os_errors(place: object) -> Iterator[None]:
    """Turn a failure of the disk into an error that says what to do."""
    try:
        yield
    except OSError as error:
        step = _NEXT_STEP.get(error.errno or 0, "Check the path and the disk, then try again")
        raise CorpusmillError(
            f"{error.filename or place}: {error.strerror or error}. Finished work is kept. {step}."
        ) from error


@contextmanager
def as_os_errors(*kinds: type[Exception]) -> Iterator[None]:
    """Raise a plain OSError for a library's error that only quotes the system's number."""
    try:
        yield
    except kinds as error:
        if found := re.search(r"(?:os error|errno =) (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise


def retry_after(
    pauses: Iterable[float], is_transient: Callable[[Exception], bool], action: Callable[[], T]
) -> T:
    """Run an action, and again after each of the pauses for as long as its error is transient."""
    for pause in pauses:
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
        time.sleep(pause)
    return action()


def require(module: str, extra: str, purpose: str, least: tuple[int, ...] = ()) -> ModuleType:
    """Import a package that only an extra installs, of at least the version `least`."""
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise CorpusmillError(
            f"{purpose} needs the package {module} ({error}). {how_to_install(extra)}"
        ) from error
    if least and tuple(map(int, re.findall(r"\d+", found.__version__)[:2])) < least:
        version = ".".join(map(str, least))
        raise CorpusmillError(
            f"{purpose} needs {module} {version}, and this environment has {found.__version__}. "
            f"If something else needs that one, make another environment. {how_to_install(extra)}"
        )
    return found


def first_line(error: BaseException) -> str:
    """Shorten a library's error, so that it can be quoted inside one of ours."""
    lines = redacted(str(error)).strip().splitlines()  # A URL that was cut would keep its login.
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__


def requirements(extra: str) -> list[str]:
    """List an extra's packages, such as `torch>=2.9`. Without an installation there are none."""
    from importlib import metadata

    try:
        lines = metadata.requires("corpusmill") or []
    except metadata.PackageNotFoundError:
        return []
    pairs = (line.partition(";") for line in lines)
    return [what for what, _, when in pairs if re.fullmatch(rf" ?extra == .{extra}.", when)]


def how_to_install(extra: str) -> str:
    """Name the packages, as corpusmill is in no index, so its name could be a stranger's."""
    in_a_clone = f'In a clone of corpusmill, run: pip install ".[{extra}]"'
    if not (packages := requirements(extra)):
        return in_a_clone
    command = shlex.join([sys.executable, "-m", "pip", "install", *packages])
    return f"{in_a_clone}. Or, anywhere:\n  {command}"
