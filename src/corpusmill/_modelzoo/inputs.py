"""The records that `setup.data` names, subset by subset."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corpusmill._base.console import Console
from corpusmill._base.errors import first_line, require
from corpusmill._base.files import atomic_write, display_path, read_bytes
from corpusmill._base.settings import suggestion
from corpusmill._base.units import first_few
from corpusmill._modelzoo.config import Config
from corpusmill._read import formats
from corpusmill._read.sources import Inputs, inputs_of

_SUFFIXES = (".jsonl", ".jsonl.zst", ".json.gz", ".jsonl.zst.tar", ".parquet", ".txt", ".fasta")
_KEYS = ("type", "source", "split", "cache_dir", "top_level_as_subsets", "subsets")


def subsets_of(config: Config, console: Console) -> Iterator[tuple[str, Inputs]]:
    """Each subset's name, which is empty if there are none, and its records."""
    data = config.setup.data
    kind, source = data.get("type"), str(data.get("source") or "")
    if kind not in ("local", "huggingface"):
        raise config.error("setup.data.type", "give local or huggingface")
    for key in data.keys() - set(_KEYS) if kind == "local" else ():
        raise config.error(
            f"setup.data.{key}", f"there is no such key.{suggestion(key, _KEYS) or ' Remove it'}"
        )
    if not source and not config.setup.metadata_files:
        raise config.error("setup.data.source", "this key is needed. Add it")
    for subset in _subsets(config, source):
        if kind == "huggingface":
            yield subset, inputs_of(_data_set(config, source, subset))
        elif config.setup.metadata_files:
            yield subset, _usable(config, "setup.metadata_files", _listed(config), console)
        else:
            folder = Path(source, subset).expanduser()
            yield subset, _usable(config, "setup.data.source", _below(config, folder), console)


def _subsets(config: Config, source: str) -> list[str]:
    data, key = config.setup.data, "setup.data.subsets"
    listed, is_each = data.get("subsets"), data.get("top_level_as_subsets")
    if sum(map(bool, (listed, is_each, config.setup.metadata_files))) > 1:
        raise config.error(
            key, "subsets, top_level_as_subsets and metadata_files exclude each other. Keep one"
        )
    if is_each:
        root = Path(source).expanduser()
        listed = sorted(
            p.name for p in root.glob("*/") if p.is_dir() and not formats.is_hidden(p.name)
        )
        if not listed:
            raise config.error(
                "setup.data.top_level_as_subsets",
                f"{source} has no folders here. List them in subsets",
            )
    if listed and (
        not isinstance(listed, list) or not all(is_inside(str(name)) for name in listed)
    ):
        raise config.error(key, "give a list of folders inside the source")
    return list(map(str, listed or [""]))


def is_inside(name: str) -> bool:
    return bool(name) and not os.path.isabs(name) and ".." not in Path(name).parts


def _below(config: Config, folder: Path) -> list[str]:
    if not folder.exists():
        raise config.error(
            "setup.data.source", f"{folder} does not exist. Paths start at {os.getcwd()}"
        )
    if folder.is_file():
        return [str(folder)]
    walked = (
        os.path.join(root, name)
        for root, _, files in os.walk(folder, followlinks=True)
        for name in files
    )
    out = os.path.join(os.path.abspath(config.setup.output_dir), "")
    return [
        path
        for path in walked
        if not formats.is_hidden(os.path.relpath(path, folder))
        and not os.path.abspath(path).startswith(out)
    ]


def _listed(config: Config) -> list[str]:
    given = config.setup.metadata_files or []
    paths = []
    for name in given.split(",") if isinstance(given, str) else given:
        if not (path := Path(name.strip()).expanduser()).is_file():
            raise config.error(
                "setup.metadata_files", f"{path} does not exist. Paths start at {os.getcwd()}"
            )
        paths += [
            line.strip() for line in read_bytes(path).decode("utf-8-sig", "replace").splitlines()
        ]
    return list(filter(None, paths))


def _usable(config: Config, key: str, paths: list[str], console: Console) -> list[str]:
    usable = sorted(path for path in paths if path.endswith(_SUFFIXES))
    if not usable:
        raise config.error(
            key,
            f"there is no {', '.join(_SUFFIXES)} file. "
            "For other formats use `corpusmill prepare`, then `export`",
        )
    if others := sorted(display_path(path) for path in paths if not path.endswith(_SUFFIXES)):
        console.say(f"Passed over {first_few(others)}, as ModelZoo does.")
    return usable


def _data_set(config: Config, source: str, subset: str) -> Any:
    datasets, data = require("datasets", "hub", "`type: huggingface`"), config.setup.data
    if not data.get("split"):
        raise config.error("setup.data.split", "this key is needed. Add it")
    options = {key: value for key, value in data.items() if key not in (*_KEYS[:2], *_KEYS[4:])}
    try:
        loaded = datasets.load_dataset(source, **options | ({"data_dir": subset} if subset else {}))
    except Exception as error:  # anything from the Hub's client to a builder's own checks
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise config.error(
            "setup.data", f"{source} does not load ({cause}). Check the keys and the connection"
        ) from error
    key = config.processing.read_hook_kwargs.get("image_key")
    if key and "Image(" in repr((loaded.features or {}).get(key)):
        if not config.setup.image_dir:
            raise config.error(
                "setup.image_dir", "the data set's images are saved there. Add this key"
            )
        return _WithImageFiles(loaded, key, Path(config.setup.image_dir).expanduser(), subset)
    return loaded


@dataclass
class _WithImageFiles:
    """A data set's records, with its images saved and named by their paths."""

    records: Any
    key: str
    folder: Path
    subset: str

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for row, record in enumerate(self.records):
            found, stem = record[self.key], os.path.join(self.subset, str(row))
            if isinstance(found, list):
                found = [self._saved(image, f"{stem}_{i}.png") for i, image in enumerate(found)]
            else:
                found = self._saved(found, f"{stem}.png")
            yield record | {self.key: found}

    def _saved(self, image: Any, name: str) -> str | None:
        if image is None:
            return None
        with atomic_write(self.folder / name) as pending:
            (image.convert("RGB") if image.mode == "CMYK" else image).save(pending.file, "PNG")
        return name
