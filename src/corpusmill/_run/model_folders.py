"""A folder that holds a model of ours, and whatever its user has added to it or edited in it.

The checksums of the files as they were written tell ours from the user's. New files go in one by
one, so nothing else in the folder is ever out of its place. The old ones are deleted first, the
new checksums are stored next, and the new files come last. So a kill leaves a folder that lacks a
file, and never one that would load as a mix of two models.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from corpusmill._base.console import Console
from corpusmill._base.files import (
    display_path,
    is_temporary,
    read_bytes,
    rename,
    retry,
    temporary_name,
)
from corpusmill._base.units import first_few
from corpusmill._run.folder import Run, RunState

Checksums = dict[str, str]  # It maps each file's name to its checksum.

_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_ASIDE = "before-step-"
_TEXT_SUFFIXES = {"", ".md", ".txt", ".json", ".jinja", ".svg", ".png", ".py", ".ipynb"}


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name))


def may_be_a_model(name: str) -> bool:
    """Tell whether a file is of a kind that may hold weights, unlike a licence or a picture."""
    return Path(name).suffix.lower() not in _TEXT_SUFFIXES


def checksum(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return retry(read)


def names_in(folder: Path) -> list[str]:
    """List a folder's files. Only an embedder's pooling lies deeper, as 1_Pooling/config.json."""
    paths = (path for pattern in ("*", "*/config.json") for path in folder.glob(pattern))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def checksums_in(folder: Path) -> Checksums:
    return {name: checksum(folder / name) for name in names_in(folder)}


def is_whole(folder: Path, names: Iterable[str]) -> bool:
    """Tell whether these files are there and parse. They may have been edited."""
    return all((folder / name).is_file() and _parses(folder / name) for name in names)


def has_whole_model(run: Run, state: RunState) -> bool:
    """Return whether model/ loads, and is the end of the run at its present length."""
    finished = state.finished
    return bool(finished and state.has_ended and is_whole(run.model, finished.files))


def edited_files(folder: Path, written: Checksums) -> list[str]:
    """List the files of a whole folder that are not as they were written."""
    return [name for name, ours in written.items() if checksum(folder / name) != ours]


def has_other_weights(folder: Path, written: Checksums) -> bool:
    """Weights that a drive has spoilt still parse, so they cannot be told from a user's own."""
    return bool(edited_files(folder, _weights_in(written)))


def _parses(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(read_bytes(path).decode())
        elif path.suffix == ".safetensors":
            return _has_all_tensors(path)
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
    return True


def _has_all_tensors(path: Path) -> bool:
    """Check the header against the size. safetensors would map the file, which Drive dislikes."""
    size, header_size = path.stat().st_size, int.from_bytes(read_bytes(path, 0, 8), "little")
    if header_size > size:
        return False
    header = json.loads(read_bytes(path, 8, header_size))
    ends = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    return bool(8 + header_size + max(ends) == size)


@contextmanager
def staging(beside: Path) -> Iterator[Path]:
    """Name a folder for the new files, on the same disk as `beside`."""
    folder = temporary_name(beside.resolve())
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def move_in(
    staged: Path,
    folder: Path,
    written: Checksums,
    store: Callable[[Checksums], None],
    step: int,
    console: Console,
    is_same_run: bool = True,
) -> None:
    """Put the staged files of a step in place of those that were `written`, keeping the user's."""
    fresh = checksums_in(staged)
    folder.mkdir(parents=True, exist_ok=True)
    ours = (x for x in names_in(folder) if x in fresh or x in written or is_weights(x))
    found = {name: checksum(folder / name) for name in ours}
    edited = [
        name
        for name, its in found.items()
        if its not in (written.get(name), fresh.get(name))
        and not _is_wreck(folder / name, staged / name)
    ]
    has_new_weights = _weights_in(fresh) != _weights_in(written)

    def may_stay(name: str) -> bool:
        is_due = is_same_run or fresh.get(name) == written.get(name)
        return is_due and not is_weights(name) and _parses(folder / name)

    kept = list(filter(may_stay, edited))
    # Edits that came with the user's own weights, such as a larger vocabulary, go with those.
    if any(map(is_weights, edited)) and not _fits(folder, staged, kept):
        kept = []
    _set_aside(folder, [name for name in edited if name not in kept], step, console)
    kept += [name for name in found if found[name] == fresh.get(name)]
    for name in found.keys() - kept:
        (folder / name).unlink(missing_ok=True)
    store(fresh)
    for name in fresh.keys() - kept:
        _move(staged / name, folder / name)
    if has_new_weights and written:
        _tell_of_older_files(folder, fresh, step, console)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    rename(source, target)


def _weights_in(files: Checksums) -> Checksums:
    return {name: its for name, its in files.items() if is_weights(name)}


def _is_wreck(path: Path, fresh: Path) -> bool:
    """Tell whether a file is damaged, and holds nothing that a user has typed."""
    if _parses(path) or not fresh.exists():
        return False
    return is_weights(path.name) or read_bytes(fresh).startswith(read_bytes(path).rstrip(b"\0"))


def _fits(folder: Path, staged: Path, edited: list[str]) -> bool:
    """Tell whether the folder's configuration still has the classes and sizes of the new one."""

    def shape(path: Path) -> dict[str, Any]:
        values = json.loads(read_bytes(path))
        kinds = ("model_type", "architectures", "quantization_config")
        sizes = {k: v for k, v in values.items() if type(v) is int and not k.endswith("_id")}
        return sizes | {key: values.get(key) for key in kinds}

    configs = {"config.json", "adapter_config.json"}.intersection(edited)
    return all(shape(folder / name) == shape(staged / name) for name in configs)


def _set_aside(folder: Path, names: list[str], step: int, console: Console) -> None:
    if not names:
        return
    places = (folder / f"{_ASIDE}{step}{f'-{n}' if n > 1 else ''}" for n in count(1))
    aside = next(place for place in places if not any((place / name).exists() for name in names))
    for name in sorted(names, key=is_weights):  # After a kill, the weights still decide the rest.
        _move(folder / name, aside / name)
    console.warn(
        f"{display_path(aside)} keeps {first_few(names, 6)}, which may hold changes of yours and "
        f"had to make way for the model of step {step:,}."
    )


def _tell_of_older_files(folder: Path, fresh: Checksums, step: int, console: Console) -> None:
    """Name what was probably made from the weights, such as a GGUF file or a folder of ONNX."""
    older = [
        path.name
        for path in sorted(folder.iterdir())
        if path.name not in {name.partition("/")[0] for name in fresh}
        and not (path.name.startswith((".", _ASIDE)) or is_temporary(path))
        and (path.is_dir() or may_be_a_model(path.name))
    ]
    if older:
        console.warn(
            f"{display_path(folder)} has the weights of step {step:,}, and still {first_few(older)}"
            " from before. Whatever you made from the older weights must be made again."
        )
