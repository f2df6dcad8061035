"""Finding the records that `setup.data` names: local files, or a Hugging Face data set."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from corpusmill._base.console import Console
from corpusmill._base.errors import first_line, require
from corpusmill._base.files import atomic_write, display_path, read_bytes
from corpusmill._base.settings import suggestion
from corpusmill._base.units import first_few
from corpusmill._integrations.modelzoo.config import Config
from corpusmill._read import formats
from corpusmill._read.sources import Inputs, inputs_of

_SUFFIXES = (".jsonl", ".jsonl.zst", ".json.gz", ".jsonl.zst.tar", ".parquet", ".txt", ".fasta")
_DATA_KEYS = ("type", "source", "split", "cache_dir", "top_level_as_subsets", "subsets")
# Every other key under `setup.data` is passed on to `datasets.load_dataset`.
_NOT_FOR_LOAD_DATASET = ("type", "source", "top_level_as_subsets", "subsets")


class InputSubset(NamedTuple):
    """Records that become a corpus and an output folder of their own."""

    name: str  # It is empty if the configuration has no subsets.
    inputs: Inputs


def subsets_of(config: Config, console: Console) -> Iterator[InputSubset]:
    """Yield the subsets. Each is listed or loaded only when its turn comes."""
    data = config.setup.data
    kind, source = data.get("type"), str(data.get("source") or "")
    if kind not in ("local", "huggingface"):
        raise config.error("setup.data.type", "give local or huggingface")
    for key in data:
        if kind == "local" and key not in _DATA_KEYS:
            hint = suggestion(key, _DATA_KEYS) or " Remove it"
            raise config.error(f"setup.data.{key}", f"there is no such key.{hint}")
    if not source and not config.setup.metadata_files:
        raise config.error("setup.data.source", "this key is needed. Add it")
    for name in _subset_names(config, source):
        if kind == "huggingface":
            yield InputSubset(name, inputs_of(_load_data_set(config, source, name)))
        elif config.setup.metadata_files:
            paths = _listed_files(config)
            yield InputSubset(
                name, _supported_files(config, "setup.metadata_files", paths, console)
            )
        else:
            paths = _files_under(config, Path(source, name).expanduser())
            yield InputSubset(name, _supported_files(config, "setup.data.source", paths, console))


def is_subfolder_name(name: str) -> bool:
    """Tell whether the name stays inside any folder that it is joined to."""
    return bool(name) and not os.path.isabs(name) and ".." not in Path(name).parts


def _subset_names(config: Config, source: str) -> list[str]:
    data, key = config.setup.data, "setup.data.subsets"
    names, uses_top_level = data.get("subsets"), data.get("top_level_as_subsets")
    if sum(map(bool, (names, uses_top_level, config.setup.metadata_files))) > 1:
        raise config.error(
            key, "subsets, top_level_as_subsets and metadata_files exclude each other. Keep one"
        )
    if uses_top_level:
        folders = (path for path in Path(source).expanduser().glob("*/") if path.is_dir())
        names = sorted(folder.name for folder in folders if not formats.is_hidden(folder.name))
        if not names:
            raise config.error(
                "setup.data.top_level_as_subsets",
                f"{source} has no folders here. List them in subsets",
            )
    if not names:
        return [""]
    if not isinstance(names, list) or not all(is_subfolder_name(str(name)) for name in names):
        raise config.error(key, "give a list of folders inside the source")
    return [str(name) for name in names]


def _files_under(config: Config, folder: Path) -> list[str]:
    """List a folder's files at any depth, except for hidden ones and those in `output_dir`."""
    if not folder.exists():
        raise config.error(
            "setup.data.source", f"{folder} does not exist. Paths start at {os.getcwd()}"
        )
    if folder.is_file():
        return [str(folder)]
    paths = (
        os.path.join(root, name)
        for root, _, files in os.walk(folder, followlinks=True)
        for name in files
    )
    output_prefix = os.path.join(os.path.abspath(config.setup.output_dir), "")
    return [
        path
        for path in paths
        if not formats.is_hidden(os.path.relpath(path, folder))
        and not os.path.abspath(path).startswith(output_prefix)
    ]


def _listed_files(config: Config) -> list[str]:
    """Return the paths that the `metadata_files` list, one on each line."""
    names = config.setup.metadata_files or []
    if isinstance(names, str):
        names = names.split(",")
    paths = []
    for name in names:
        listing = Path(name.strip()).expanduser()
        if not listing.is_file():
            raise config.error(
                "setup.metadata_files", f"{listing} does not exist. Paths start at {os.getcwd()}"
            )
        lines = read_bytes(listing).decode("utf-8-sig", "replace").splitlines()
        paths += [line.strip() for line in lines if line.strip()]
    return paths


def _supported_files(config: Config, key: str, paths: list[str], console: Console) -> list[str]:
    """Return the files that ModelZoo would read, in its order, and name the others to the user."""
    supported = sorted(path for path in paths if path.endswith(_SUFFIXES))
    if not supported:
        raise config.error(
            key,
            f"there is no {', '.join(_SUFFIXES)} file. "
            "For other formats use `corpusmill prepare`, then `export`",
        )
    if others := sorted(display_path(path) for path in paths if not path.endswith(_SUFFIXES)):
        console.say(f"Passed over {first_few(others)}, as ModelZoo does.")
    return supported


def _load_data_set(config: Config, source: str, subset: str) -> Any:
    datasets = require("datasets", "hub", "`type: huggingface`")
    data = config.setup.data
    if not data.get("split"):
        raise config.error("setup.data.split", "this key is needed. Add it")
    options = {key: value for key, value in data.items() if key not in _NOT_FOR_LOAD_DATASET}
    if subset:
        options["data_dir"] = subset
    try:
        records = datasets.load_dataset(source, **options)
    except Exception as error:  # The Hub's client and each builder have errors of their own.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise config.error(
            "setup.data", f"{source} does not load ({cause}). Check the keys and the connection"
        ) from error
    image_key = config.processing.read_hook_kwargs.get("image_key")
    # The repr also shows an `Image` feature that is nested in a list.
    if image_key and "Image(" in repr((records.features or {}).get(image_key)):
        if not config.setup.image_dir:
            raise config.error(
                "setup.image_dir", "the data set's images are saved there. Add this key"
            )
        image_dir = Path(config.setup.image_dir).expanduser()
        return _WithImageFiles(records, image_key, image_dir, subset)
    return records


@dataclass
class _WithImageFiles:
    """A data set's records, with each image saved as a PNG file and replaced by its path."""

    records: Any
    image_key: str
    image_dir: Path
    subset: str

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for number, record in enumerate(self.records):
            value, stem = record[self.image_key], os.path.join(self.subset, str(number))
            if isinstance(value, list):
                value = [self._save(image, f"{stem}_{i}.png") for i, image in enumerate(value)]
            else:
                value = self._save(value, f"{stem}.png")
            yield record | {self.image_key: value}

    def _save(self, image: Any, name: str) -> str | None:
        if image is None:
            return None
        with atomic_write(self.image_dir / name) as pending:
            if image.mode == "CMYK":  # PNG has no such mode.
                image = image.convert("RGB")
            image.save(pending.file, "PNG")
        return name
