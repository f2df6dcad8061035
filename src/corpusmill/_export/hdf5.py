"""HDF5 files as ModelZoo writes them, and the data_params.json beside them."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import deflate
import msgspec
import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._export.outputs import Counts, Output, SummaryFile, WholeFile, shards
from corpusmill._export.samples import Sample, SampleFormat, sum_up
from corpusmill._rows.order import WINDOW, Order
from corpusmill._rows.source import RowReader, RowSource
from corpusmill._tokenize.tokenizer import Tokenizer

TOKENIZER_FOLDER = ".tokenizer"  # for the viewer


class Samples:
    """A sheet's rows in a form, by their position in the export."""

    def __init__(
        self,
        sheet: RowSource,
        form: SampleFormat,
        seed: int,
        shuffle: int | None,
        each: int = 1,
        count: int | None = None,
    ) -> None:
        """`each` rows make a sample. `shuffle` is a seed."""
        self.sheet, self.form, self._seed, self._each = sheet, form, seed, each
        self.count = len(sheet) // each if count is None else count
        block = max(1, sheet.block // each)
        self._order = None if shuffle is None else Order(self.count, block, shuffle)
        self._reader = RowReader(sheet, WINDOW * each + 1 if self._order else 2)

    def at(self, positions: range, counts: Counts) -> Iterator[Sample]:
        numbers = self._order.rows_at(positions).tolist() if self._order else positions
        for number in numbers:
            key = self._seed, "row", number
            rows = [self._reader.pack(number * self._each + i, *key) for i in range(self._each)]
            yield self.form(rows, counts, *key)

    def parts(self, folder: str, per_file: int) -> list[Output]:
        stem = "output_chunk_" if self._order else "output_chunk_0_"
        ranges = enumerate(shards(self.count, per_file))
        return [WholeFile(f"{folder}{stem}{n}.h5", partial(self._write, r)) for n, r in ranges]

    def _write(self, positions: range, path: Path) -> Counts:
        import h5py

        counts: Counts = Counter()
        # Drives refuse HDF5's locks.
        with h5py.File(path, "w", locking=False) as file:
            file.attrs["n_examples"] = np.int64(len(positions))
            sets: dict[str, Any] = {}
            shapes: dict[str, Any] = {}
            for row, sample in enumerate(self.at(positions, counts)):
                if not sets:
                    sets = {
                        name: _dataset(file, name, v, len(positions)) for name, v in sample.items()
                    }
                    shapes = _shapes(sample)
                if _shapes(sample) != shapes:
                    raise CorpusmillError(
                        f"One row has the arrays {shapes} and another {_shapes(sample)}. "
                        "The token generator must give every row the same."
                    )
                for name, values in sample.items():
                    if values.dtype == object:
                        sets[name][row] = values
                    else:
                        packed = deflate.zlib_compress(values.tobytes(), 1)
                        sets[name].id.write_direct_chunk((row, *[0] * values.ndim), packed)
        counts["n_examples"] = len(positions)
        return counts


def _shapes(sample: Sample) -> dict[str, Any]:
    return {name: (str(values.dtype.char), values.shape) for name, values in sample.items()}


def _dataset(file: Any, name: str, first: Any, rows: int) -> Any:
    import h5py

    dtype = h5py.string_dtype() if first.dtype == object else first.dtype
    options = {"compression": "gzip", "compression_opts": 4, "track_times": False}
    return file.create_dataset(
        name, (rows, *first.shape), dtype, chunks=(1, *first.shape), **options
    )


def data_params(
    folder: str, sections: dict[str, Any], features: list[str], length: int, known: Counts
) -> SummaryFile:
    """`known` are the counters that do not come from the rows."""

    def content(counts: Counts) -> bytes:
        counts.update(known)
        params = sections | {"features": features, "post-process": sum_up(counts, length, features)}
        return msgspec.json.format(msgspec.json.encode(params, enc_hook=str), indent=4) + b"\n"

    return SummaryFile(f"{folder}data_params.json", content)


def tokenizer_parts(tokenizer: Tokenizer) -> list[Output]:
    files = {
        "tokenizer.json": tokenizer.json,
        "tokenizer_config.json": msgspec.json.encode(tokenizer.config),
    }
    return [
        SummaryFile(f"{TOKENIZER_FOLDER}/{name}", partial(_constant, data))
        for name, data in files.items()
    ]


def _constant(data: bytes, counts: Counts) -> bytes:
    return data
