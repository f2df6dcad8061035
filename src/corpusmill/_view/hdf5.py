"""The view of a folder of HDF5 files, whether corpusmill or ModelZoo wrote them.

The summary counts the rows of every file, but its shares and warnings come from a sample.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from corpusmill._base.errors import CorpusmillError, DamagedError, first_line
from corpusmill._base.files import display_path, read_bytes, stamp_of
from corpusmill._base.units import plural
from corpusmill._export.hdf5 import TOKENIZER_FOLDER
from corpusmill._inspect.summary import MANY_UNKNOWN, MUCH_PADDING
from corpusmill._integrations.modelzoo.tokenizer import load_gpt2
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._tokenize.tokenizer import load_tokenizer
from corpusmill._view.figures import histogram, percentage, settings_table
from corpusmill._view.hdf5_rows import RowDecoder, RowTexts, joined, read_rows
from corpusmill._view.search import LONGEST_MATCH, Hit, Result, Search, Stretch
from corpusmill._view.sequences import TokenSequence
from corpusmill._view.server import Query, read_image
from corpusmill._view.settings import ViewSettings

_NO_TOKENIZER = "The tokenizer was not found, so there are only ids. Give --tokenizer."
_SAMPLED_FILES = 20
_SAMPLED_TOKENS = 1 << 18
_MIN_SAMPLED_ROWS = 20
_SEARCH_TOKENS_PER_READ = 1 << 20
_ROWS_PER_FILE = 1 << 32  # A search's position is its file's number times this, plus its row's.
_SECTION_TITLES = {
    "post-process": "Counters",
    "corpusmill": "Skipped, cut and left out",
    "setup": "setup",
    "processing": "processing",
    "dataset": "dataset",
}


def hdf5_files(path: Path) -> list[Path]:
    """Return the file itself, or a folder's HDF5 files with 2 sorted before 10."""

    def natural_order(file: Path) -> list[Any]:
        parts = re.split("([0-9]+)", str(file))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    return [path] if path.is_file() else sorted(path.rglob("*.h5"), key=natural_order)


def stamp_of_files(files: list[Path], settings: ViewSettings) -> list[tuple[str, str]]:
    """Cover the files and their data_params.json, which is written after their tokenizer."""
    folders = dict.fromkeys(file.parent for file in files)
    paths = [*files, *(_params_file(folder, settings) for folder in folders)]
    return [(str(path), stamp_of(path.stat())) for path in paths if path.exists()]


def _params_file(folder: Path, settings: ViewSettings) -> Path:
    return Path(settings.data_params or folder / "data_params.json").expanduser()


@contextmanager
def _open_hdf5(path: Path) -> Iterator[Any]:
    """Open a file, and blame it for any error that reading it raises inside the block."""
    import h5py

    try:
        # Python opens it, since HDF5's locks fail on network drives and clash with other handles.
        with path.open("rb") as raw, h5py.File(raw) as file:
            yield file
    except (OSError, KeyError, ValueError, IndexError, RuntimeError) as error:
        raise DamagedError(
            f"{display_path(path)} is damaged, or not laid out as ModelZoo does it "
            f"({first_line(error)}). Choose another file, or write it again."
        ) from None


def _load_texts(name: str, merges: str = "") -> TokenTexts:
    return TokenTexts(load_gpt2(name, merges) if merges else load_tokenizer(name))


class Hdf5View:
    """Answers the page's requests about HDF5 files. Its public methods are the server's routes.

    Each subfolder has its own data_params.json, so warnings and summaries cover one folder.
    """

    def __init__(self, path: Path, files: list[Path], settings: ViewSettings) -> None:
        self._path = path
        self._files = files
        self._settings = settings
        self._decoder = lru_cache(64)(self._make_decoder)
        self._sample = lru_cache(8)(self._read_sample)
        self._row_count = lru_cache(8)(self._count_rows)
        self._load_texts = lru_cache(8)(_load_texts)
        self._decoder(files[0].parent)  # A missing data_params.json is reported before the start.

    def _read_params(self, folder: Path) -> dict[str, Any]:
        path = _params_file(folder, self._settings)
        if not path.is_file():
            raise CorpusmillError(
                f"{display_path(path)} does not exist, so the job that wrote these files may not "
                "have finished. Run it again, or name the file with --data-params."
            )
        try:
            return msgspec.json.decode(read_bytes(path), type=dict[str, Any])
        except ValueError as error:
            raise CorpusmillError(
                f"{display_path(path)} is damaged ({error}). Write it again."
            ) from None

    def _make_decoder(self, folder: Path) -> RowDecoder:
        return RowDecoder(self._find_tokenizer(folder), self._read_params(folder))

    def _find_tokenizer(self, folder: Path) -> TokenTexts | None:
        """Use --tokenizer, or else the export's own copy, or else the one in data_params.json.

        A custom class is never imported, since nothing that a file names may be run.
        """
        if self._settings.tokenizer:
            return self._load_texts(self._settings.tokenizer)
        processing = self._read_params(folder).get("processing") or {}
        params = processing.get("tokenizer_params") or {}
        copies = (parent / TOKENIZER_FOLDER for parent in (folder, *folder.parents[:3]))
        name = (
            next((str(copy) for copy in copies if copy.is_dir()), None)
            or processing.get("huggingface_tokenizer")
            or params.get("pretrained_model_name_or_path")
        )
        encoder_file = params.get("encoder_file")
        with suppress(CorpusmillError):
            if not name and processing.get("custom_tokenizer") == "gpt2tokenizer":
                return self._load_texts(str(encoder_file), str(params.get("vocab_file")))
            return self._load_texts(str(name or encoder_file or ""))
        return None

    def _chosen_file(self, query: Query) -> Path:
        return self._files[query.number("file", len(self._files))]

    def _name(self, file: Path) -> str:
        return file.name if file == self._path else file.relative_to(self._path).as_posix()

    def _read_row(self, path: Path, file: Any, row: int) -> list[TokenSequence]:
        arrays = {
            name: (dataset.asstr() if dataset.dtype == object else dataset)[row]
            for name, dataset in file.items()
        }
        return self._decoder(path.parent).sequences(arrays, f"{self._name(path)}, row {row:,}")

    def _files_in(self, folder: Path) -> list[Path]:
        return [file for file in self._files if file.parent == folder]

    def _read_sample(self, folder: Path) -> tuple[list[TokenSequence], dict[Path, str]]:
        """Return rows from all over a folder, and what is wrong with the files that gave none."""
        files = self._files_in(folder)
        sampled_files = files[:: math.ceil(len(files) / _SAMPLED_FILES)]
        sample: list[TokenSequence] = []
        problems = {}
        for path in sampled_files:
            try:
                with _open_hdf5(path) as file:
                    count, seq_len = len(file["data"]), file["data"].shape[-1]
                    rows_wanted = max(_MIN_SAMPLED_ROWS, _SAMPLED_TOKENS // seq_len)
                    stride = math.ceil(count * len(sampled_files) / rows_wanted)
                    numbers = range(0, count, max(1, stride))
                    sample += [s for number in numbers for s in self._read_row(path, file, number)]
            except CorpusmillError as error:
                problems[path] = str(error)
        if not sample:
            raise CorpusmillError(
                f"No file in {display_path(folder)} can be read. Write them again."
            )
        return sample, problems

    def _count_rows(self, folder: Path) -> tuple[int, dict[Path, str]]:
        """Open every file. Return the rows of the sound ones, and what is wrong with the others."""
        count, problems = 0, dict(self._sample(folder)[1])
        for path in self._files_in(folder):
            try:
                with _open_hdf5(path) as file:
                    count += 0 if path in problems else len(file["data"])
            except DamagedError as error:
                problems[path] = str(error)
        return count, problems

    def about(self, query: Query) -> dict[str, Any]:
        files = [self._name(file) for file in self._files]
        pages = ["rows", "summary", "search"]
        return {"kind": "hdf5", "name": display_path(self._path), "files": files, "pages": pages}

    def row(self, query: Query) -> dict[str, Any]:
        path = self._chosen_file(query)
        with _open_hdf5(path) as file:
            count = len(file["data"])
            number = query.number("row", count)
            return {"row": number, "rows": count, "sequences": self._read_row(path, file, number)}

    def image(self, query: Query) -> tuple[str, bytes]:
        images = self.row(query)["sequences"][0].images
        folder = self._chosen_file(query).parent
        image_dir = self._decoder(folder).setting("setup", "image_dir") or "."
        # The folder is relative to where the job ran, which is likely here or above the files.
        candidates = (start / str(image_dir) for start in (Path.cwd(), *folder.parents[:4]))
        root = self._settings.image_dir
        root = root or next((str(path) for path in candidates if path.is_dir()), image_dir)
        return read_image(root, images[query.number("image", len(images))].name)

    def warnings(self, query: Query) -> list[str]:
        folder = self._chosen_file(query).parent
        sample, _ = self._sample(folder)
        return list(_warnings_about(sample, self._decoder(folder)))

    def summary(self, query: Query) -> dict[str, Any]:
        folder = self._chosen_file(query).parent
        decoder = self._decoder(folder)
        sample, _ = self._sample(folder)
        count, problems = self._row_count(folder)
        seq_len = len(sample[0].ids)
        positions = len(sample) * seq_len
        sizes = np.array([sequence.pieces[-1].stop for sequence in sample])
        trained = sum(len(sequence.loss) - sequence.loss.count(0) for sequence in sample)
        basis = "of all positions"
        if len(sample) < count:
            basis = f"in {plural(len(sample), 'sampled row')}"
        files = plural(len(self._files_in(folder)) - len(problems), "file")
        if problems:
            files += f", without {len(problems):,} damaged"
        damaged = [(self._name(path), "", problem) for path, problem in problems.items()]
        return {
            "tiles": [
                ("Rows", f"{count:,}", f"of {seq_len:,}, in {files}"),
                ("Trained on", percentage(trained, positions), basis),
                ("Padding", percentage(positions - sizes.sum(), positions), basis),
            ],
            "histogram": histogram(sizes, "row", count),
            "accounts": [],
            "tables": [
                {"title": "Damaged files", "rows": damaged, "is_list": True},
                *(
                    {"title": title, "rows": settings_table(decoder.params.get(section) or {})}
                    for section, title in _SECTION_TITLES.items()
                ),
            ],
        }

    def search(self, query: Query) -> dict[str, Any]:
        """Search one file from the position `from` on, and say where the next request starts."""
        end = len(self._files) * _ROWS_PER_FILE
        file_number, first_row = divmod(query.number("from", end), _ROWS_PER_FILE)
        try:
            texts = self._decoder(self._files[file_number].parent).texts
        except CorpusmillError as error:
            following = (file_number + 1) * _ROWS_PER_FILE
            return {"hits": [], "next": following, "of": end, "notes": [f"Not searched: {error}"]}
        if not texts:
            raise CorpusmillError(_NO_TOKENIZER)
        search = Search(texts, query)
        try:
            hits, next_row = self._search_file(search, file_number, first_row)
        except DamagedError as error:
            hits, next_row = [], None
            search.notes.append(f"Not searched: {error}")
        position = (file_number + 1, 0) if next_row is None else (file_number, next_row)
        following = position[0] * _ROWS_PER_FILE + position[1]
        return {"hits": hits, "next": following, "of": end, "notes": search.notes}

    def _search_file(
        self, search: Search, number: int, first_row: int
    ) -> tuple[list[Result], int | None]:
        """Return some hits, and the row to go on from unless the file has ended."""
        path = self._files[number]
        decoder = self._decoder(path.parent)
        with _open_hdf5(path) as file:
            count, seq_len = len(file["data"]), file["data"].shape[-1]
            lookahead = 1 + LONGEST_MATCH // seq_len

            def read(first: int) -> Stretch:
                stop = first + max(1, _SEARCH_TOKENS_PER_READ // seq_len)
                rows = read_rows(file, slice(first, stop), decoder)
                if stop < count:
                    return joined(rows, read_rows(file, slice(stop, stop + lookahead), decoder))
                return joined(rows, self._start_of_next_file(number, lookahead))

            def describe(hit: Hit) -> Result:
                match = int(np.argmax(hit.is_certain))
                row = read_rows(file, slice(hit.item, hit.item + 1), decoder)
                target = {"file": number, "row": hit.item} | row.place(*hit.matches[match])
                source = f"{self._name(path)}, row {hit.item:,}"
                return search.excerpt(hit, match) | {"source": source, "target": target}

            results, next_row = search.run(read, describe, first_row, count)
        return results, next_row if next_row < count else None

    def _start_of_next_file(self, number: int, rows: int) -> RowTexts | None:
        folder = self._files[number].parent
        for path in self._files[number + 1 : number + 2]:
            with suppress(DamagedError), _open_hdf5(path) as file:
                if path.parent == folder:
                    return read_rows(file, slice(rows), self._decoder(folder))
        return None


def _warnings_about(sample: list[TokenSequence], decoder: RowDecoder) -> Iterator[str]:
    """Yield a sentence for each sign in these rows that the preprocessing went wrong."""
    first, count = sample[0], len(sample)
    ids = np.concatenate([sequence.ids[: sequence.pieces[-1].stop] for sequence in sample])
    padding = 1 - len(ids) / (count * len(first.ids))
    roles = decoder.texts.info.roles if decoder.texts else {}
    bos, eos, unknown = roles.get("bos"), decoder.eos_id, roles.get("unk")

    if not decoder.texts:
        yield _NO_TOKENIZER
    has_labels = first.is_causal or first.label_texts
    untrained = sum(not any(sequence.loss) for sequence in sample)
    if has_labels and untrained:
        yield f"{untrained:,} of {count:,} sampled rows have nothing to train on."
    doubled = sum(sequence.ids[:2] == [bos, bos] and not sequence.images for sequence in sample)
    if doubled:
        yield f"{doubled:,} of {count:,} sampled rows begin with two BOS tokens."
    is_packed = first.is_shifted and count > 20 and len(ids) > 0.95 * count * len(first.ids)
    ending_in_eos = sum(sequence.labels[-1] == eos for sequence in sample)
    if is_packed and ending_in_eos > 2 and not np.any(ids == eos):
        yield (
            "No EOS separates the packed documents, and rows end in one that replaced a token. "
            "`corpusmill cerebras` runs the same configuration without this fault."
        )
    if padding > MUCH_PADDING and count > 4:
        yield f"{padding:.0%} of the positions are padding."
    unknown_share = np.mean(ids == unknown)
    if unknown not in (eos, bos) and unknown_share > MANY_UNKNOWN:
        yield f"{unknown_share:.1%} of the tokens are the unknown token."
