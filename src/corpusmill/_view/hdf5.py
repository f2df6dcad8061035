"""What the page shows of a folder of HDF5 files, ours or ModelZoo's."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.files import display_path, read_bytes
from corpusmill._base.units import plural
from corpusmill._export.hdf5 import TOKENIZER_FOLDER
from corpusmill._inspect.summary import MANY_UNKNOWN, MUCH_PADDING
from corpusmill._modelzoo.tokenizer import load_gpt2
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._tokenize.tokenizer import load_tokenizer
from corpusmill._view.figures import flattened, histogram, share
from corpusmill._view.hdf5_rows import Hdf5Rows
from corpusmill._view.images import read_image
from corpusmill._view.query import Query
from corpusmill._view.search import searcher_of
from corpusmill._view.sequences import Sequence
from corpusmill._view.settings import ViewSettings

_NO_TOKENIZER = "The tokenizer was not found, so there are only ids. Give --tokenizer."
_SAMPLED_TOKENS, _SEARCHED_TOKENS = 1 << 18, 1 << 20


def hdf5_files(path: Path) -> list[Path]:
    def in_order(file: Path) -> list[Any]:
        return [
            int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]+)", str(file)))
        ]

    return [path] if path.is_file() else sorted(path.rglob("*.h5"), key=in_order)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import h5py

    try:
        # As a plain file: HDF5's locks fail on drives, and clash with the caller's own handle.
        with path.open("rb") as raw, h5py.File(raw) as file:
            yield file
    except (OSError, KeyError, ValueError, IndexError, RuntimeError) as error:
        raise CorpusmillError(
            f"{display_path(path)} is damaged, or not laid out as ModelZoo does it "
            f"({first_line(error)}). "
            "Choose another file, or write it again."
        ) from None


def _load(name: str, merges: str = "") -> TokenTexts:
    return TokenTexts(load_gpt2(name, merges) if merges else load_tokenizer(name))


class Hdf5View:
    def __init__(self, path: Path, files: list[Path], settings: ViewSettings) -> None:
        self._path, self._files, self._settings = path, files, settings
        self._rows, self._sample = lru_cache(64)(self._rows_of), lru_cache(8)(self._sampled)
        self._load = lru_cache(8)(_load)
        self._rows(files[0].parent)

    def _params(self, folder: Path) -> dict[str, Any]:
        path = Path(self._settings.data_params or folder / "data_params.json").expanduser()
        if not path.is_file():
            raise CorpusmillError(
                f"{display_path(path)} does not exist, so the job that wrote these files may not "
                "have "
                "finished. Run it again, or name the file with --data-params."
            )
        try:
            return msgspec.json.decode(read_bytes(path), type=dict[str, Any])
        except ValueError as error:
            raise CorpusmillError(
                f"{display_path(path)} is damaged ({error}). Write it again."
            ) from None

    def _rows_of(self, folder: Path) -> Hdf5Rows:
        return Hdf5Rows(self._tokenizer(folder), self._params(folder))

    def _tokenizer(self, folder: Path) -> TokenTexts | None:
        if self._settings.tokenizer:
            return self._load(self._settings.tokenizer)
        processing = self._params(folder).get("processing") or {}
        given = processing.get("tokenizer_params") or {}
        own = (up / TOKENIZER_FOLDER for up in (folder, *folder.parents[:3]))
        name = next((str(p) for p in own if p.is_dir()), processing.get("huggingface_tokenizer"))
        # A custom class is named in the file, and nothing that a file names is run.
        name = name or given.get("pretrained_model_name_or_path")
        with suppress(CorpusmillError):
            if not name and processing.get("custom_tokenizer") == "gpt2tokenizer":
                return self._load(str(given.get("encoder_file")), str(given.get("vocab_file")))
            return self._load(str(name or given.get("encoder_file") or ""))
        return None

    def _file(self, query: Query) -> Path:
        return self._files[query.number("file", len(self._files))]

    def _name(self, file: Path) -> str:
        return file.name if file == self._path else file.relative_to(self._path).as_posix()

    def about(self, query: Query) -> dict[str, Any]:
        return {
            "kind": "hdf5",
            "name": display_path(self._path),
            "files": list(map(self._name, self._files)),
        }

    def _sequences(self, path: Path, file: Any, row: int) -> list[Sequence]:
        arrays = {name: (d.asstr() if d.dtype == object else d)[row] for name, d in file.items()}
        return self._rows(path.parent).sequences(arrays, f"{self._name(path)}, row {row:,}")

    def row(self, query: Query) -> dict[str, Any]:
        with _opened(path := self._file(query)) as file:
            number = query.number("row", count := len(file["data"]))
            return {"row": number, "rows": count, "sequences": self._sequences(path, file, number)}

    def image(self, query: Query) -> tuple[str, bytes]:
        images, folder = self.row(query)["sequences"][0].images, self._file(query).parent
        named = (self._rows(folder).params.get("setup") or {}).get("image_dir") or "."
        # It is relative to where the job ran, which is likely here or above the files.
        places = (start / str(named) for start in (Path.cwd(), *folder.parents[:4]))
        root = self._settings.image_dir or next((str(p) for p in places if p.is_dir()), named)
        return read_image(root, images[query.number("image", len(images))].name)

    def _sampled(self, folder: Path) -> tuple[list[Sequence], int]:
        """Rows from all over a folder, and about how many it has."""
        files = [file for file in self._files if file.parent == folder]
        chosen, found, rows = files[:: -(-len(files) // 20)], [], 0
        for path in chosen:
            with suppress(CorpusmillError), _opened(path) as file:
                count, length = len(file["data"]), file["data"].shape[-1]
                step = -(-count * len(chosen) // max(20, _SAMPLED_TOKENS // length))
                found += [s for n in range(0, count, step) for s in self._sequences(path, file, n)]
                rows += count
        if not found:
            raise CorpusmillError(
                f"No file in {display_path(folder)} can be read. Write them again."
            )
        return found, rows * len(files) // len(chosen)

    def warnings(self, query: Query) -> list[str]:
        folder = self._file(query).parent
        sample, rows = self._sample(folder)[0], self._rows(folder)
        ids = np.concatenate([s.ids[: s.pieces[-1].stop] for s in sample])
        bos, unknown = (
            rows.texts.info.roles.get(role) if rows.texts else None for role in ("bos", "unk")
        )
        has_labels = sample[0].is_causal or bool(sample[0].label_texts)
        is_packed = (
            sample[0].is_shifted
            and len(sample) > 20
            and len(ids) > 0.95 * len(sample) * len(sample[0].ids)
        )
        untrained = sum(not any(s.loss) for s in sample) * has_labels
        doubled = sum(s.ids[:2] == [bos, bos] and not s.images for s in sample)
        padding = 1 - len(ids) / (len(sample) * len(sample[0].ids))
        ends = sum(s.labels[-1] == rows.eos for s in sample)
        checks = (
            (not rows.texts, _NO_TOKENIZER),
            (untrained, f"{untrained:,} of {len(sample):,} sampled rows have nothing to train on."),
            (doubled, f"{doubled:,} of {len(sample):,} sampled rows begin with two BOS tokens."),
            (
                is_packed and ends > 2 and not np.any(ids == rows.eos),
                "No EOS separates the packed documents, and rows end in one that replaced a token. "
                "`corpusmill cerebras` runs the same configuration without this fault.",
            ),
            (
                padding > MUCH_PADDING and len(sample) > 4,
                f"{padding:.0%} of the positions are padding.",
            ),
            (
                unknown not in (rows.eos, bos) and np.mean(ids == unknown) > MANY_UNKNOWN,
                f"{np.mean(ids == unknown):.1%} of the tokens are the unknown token.",
            ),
        )
        return [message for is_wrong, message in checks if is_wrong]

    def summary(self, query: Query) -> dict[str, Any]:
        folder = self._file(query).parent
        params, (sample, estimate) = self._rows(folder).params, self._sample(folder)
        counters = params.get("post-process") or {}
        count = estimate if self._path.is_file() else counters.get("n_examples") or estimate
        length = len(sample[0].ids)
        sizes, positions = np.array([s.pieces[-1].stop for s in sample]), len(sample) * length
        basis = (
            "of all positions"
            if len(sample) >= count
            else f"in {plural(len(sample), 'sampled row')}"
        )
        files = sum(file.parent == folder for file in self._files)
        tiles = [
            ("Rows", f"{count:,}", f"of {length:,}, in {plural(files, 'file')}"),
            (
                "Trained on",
                share(sum(len(s.loss) - s.loss.count(0) for s in sample), positions),
                basis,
            ),
            ("Padding", share(positions - sizes.sum(), positions), basis),
        ]
        names = {"post-process": "Counters", "corpusmill": "Skipped, cut and left out"}
        sections = (*names, "setup", "processing", "dataset")
        tables = [
            {"title": names.get(s, s), "rows": flattened(params.get(s) or {})} for s in sections
        ]
        return {
            "tiles": tiles,
            "histogram": histogram(sizes, "row", count),
            "accounts": [],
            "tables": tables,
        }

    def search(self, query: Query) -> dict[str, Any]:
        """A file at a time. Its number lies above the row's in `from`."""
        number, first = divmod(query.number("from", len(self._files) << 32), 1 << 32)
        with _opened(path := self._files[number]) as file:
            data = file["data"]
            count, length = len(data), data.shape[-1]
            sides = [0, 3] if data.shape[1] == 6 else [0]

            def read(row: int) -> tuple[NDArray[Any], NDArray[np.int64]]:
                ids = data[row : row + max(1, _SEARCHED_TOKENS // length)][:, sides]
                return ids.ravel(), np.arange(len(ids) + 1) * length * len(sides)

            if not (texts := self._rows(path.parent).texts):
                raise CorpusmillError(_NO_TOKENIZER)
            hits, after = searcher_of(texts).search(query.get("text", ""), read, first, count)
        found = []
        for hit in hits:
            side, token = divmod(hit.token, length)
            target = {"file": number, "row": hit.item, "side": side, "token": token}
            found.append(
                hit._asdict()
                | {"source": f"{self._name(path)}, row {hit.item:,}", "target": target}
            )
        place = (number << 32) + after if after < count else (number + 1) << 32
        return {"hits": found, "next": place, "of": len(self._files) << 32}
