"""HDF5 files as ModelZoo writes them, and the data_params.json beside them.

`export --format hdf5` starts at `hdf5_outputs`, which chooses the sample format that suits the
corpus. `cerebras` takes the format from its configuration, and uses `Samples` directly.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import deflate
import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError, as_os_errors
from corpusmill._base.settings import changed
from corpusmill._export.outputs import (
    Counts,
    Output,
    SplitOutputs,
    SplitRequest,
    SummaryFile,
    WholeFile,
    even_shards,
)
from corpusmill._export.samples import MaskedFormat, PairFormat, Sample, SampleFormat, ShiftedFormat
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.order import WINDOW, Order
from corpusmill._rows.source import PackedRow, RowReader, RowSource
from corpusmill._store.documents import Documents
from corpusmill._tokenize.spans import IMAGE
from corpusmill._tokenize.tokenizer import Tokenizer

TOKENIZER_FOLDER = ".tokenizer"  # The viewer decodes the files with the tokenizer in this folder.

# data_params.json has these counters even where they are 0.
_REQUIRED_COUNTERS = (
    "n_examples",
    "num_pad_tokens",
    "non_pad_tokens",
    "loss_valid_tokens",
    "num_masked_tokens",
)


class Samples:
    """The samples of one folder in the order of the export, and the files that hold them."""

    def __init__(
        self,
        source: RowSource,
        format: SampleFormat,
        *,
        seed: int,
        shuffle_seed: int | None,
        rows_per_sample: int = 1,
        count: int | None = None,
    ) -> None:
        """`seed` decides masks and other draws within a sample. `count` keeps only the first."""
        self._format = format
        self._seed = seed
        self._rows_per_sample = rows_per_sample
        self._count = len(source) // rows_per_sample if count is None else count
        self._order = None
        if shuffle_seed is not None:
            block = max(1, source.block // rows_per_sample)
            self._order = Order(self._count, block, shuffle_seed)
        cached_blocks = WINDOW * rows_per_sample + 1 if self._order else 2
        self._reader = RowReader(source, cached_blocks)

    def outputs(self, folder: str, samples_per_file: int) -> list[Output]:
        """Describe the files, under the names that ModelZoo gives them."""
        stem = "output_chunk_" if self._order else "output_chunk_0_"
        return [
            WholeFile(f"{folder}{stem}{number}.h5", partial(self._write, shard))
            for number, shard in enumerate(even_shards(self._count, samples_per_file))
        ]

    def _samples(self, positions: range, counts: Counts) -> Iterator[Sample]:
        numbers = self._order.rows_at(positions).tolist() if self._order else positions
        size = self._rows_per_sample
        for number in numbers:
            key = self._seed, "row", number
            rows = [self._reader.pack(number * size + index, *key) for index in range(size)]
            yield self._format(rows, counts, *key)

    def _write(self, positions: range, path: Path) -> Counts:
        import h5py

        counts: Counts = Counter()
        # Network drives refuse HDF5's locks.
        with as_os_errors(OSError, RuntimeError), h5py.File(path, "w", locking=False) as file:
            file.attrs["n_examples"] = np.int64(len(positions))
            datasets: dict[str, Any] = {}
            shapes: dict[str, Any] = {}
            for index, sample in enumerate(self._samples(positions, counts)):
                if not datasets:
                    shapes = _shapes(sample)
                    for name, values in sample.items():
                        datasets[name] = _create_dataset(file, name, values, len(positions))
                if _shapes(sample) != shapes:
                    raise CorpusmillError(
                        f"One row has the arrays {shapes} and another {_shapes(sample)}. "
                        "The token generator must give every row the same."
                    )
                for name, values in sample.items():
                    _write_entry(datasets[name], index, values)
        counts["n_examples"] = len(positions)
        return counts


def _shapes(sample: Sample) -> dict[str, Any]:
    return {name: (str(values.dtype.char), values.shape) for name, values in sample.items()}


def _create_dataset(file: Any, name: str, entry: NDArray[Any], count: int) -> Any:
    """Create a dataset for `count` arrays like `entry`, with one HDF5 chunk for each."""
    import h5py

    return file.create_dataset(
        name,
        (count, *entry.shape),
        h5py.string_dtype() if entry.dtype == object else entry.dtype,
        chunks=(1, *entry.shape),
        compression="gzip",
        compression_opts=4,
        track_times=False,  # The same export must give the same bytes.
    )


def _write_entry(dataset: Any, index: int, values: NDArray[Any]) -> None:
    if values.dtype == object:
        dataset[index] = values
    else:  # Compressing the HDF5 chunk with libdeflate is faster than HDF5's own filter.
        compressed = deflate.zlib_compress(values.tobytes(), 1)
        dataset.id.write_direct_chunk((index, *[0] * values.ndim), compressed)


def data_params_output(
    folder: str, sections: dict[str, Any], features: list[str], seq_len: int, extra_counts: Counts
) -> SummaryFile:
    """Describe data_params.json. `extra_counts` are the counters that no sample adds to."""

    def content(counts: Counts) -> bytes:
        counts.update(extra_counts)
        counters = _final_counters(counts, seq_len, features)
        params = sections | {"features": features, "post-process": counters}
        return msgspec.json.format(msgspec.json.encode(params, enc_hook=str), indent=4) + b"\n"

    return SummaryFile(f"{folder}data_params.json", content)


def _final_counters(counts: Counts, seq_len: int, features: list[str]) -> dict[str, Any]:
    """Add the totals and averages that ModelZoo derives from its counters."""
    counters: dict[str, Any] = dict.fromkeys(_REQUIRED_COUNTERS, 0)
    counters |= counts
    counters["num_tokens"] = counts["n_examples"] * seq_len
    if "chosen_labels" in features:
        counters["num_tokens"] *= 6  # For DPO, ModelZoo counts all six features.
    samples = max(counts["n_examples"], 1)
    for unit in ("chars", "bytes"):
        if f"raw_{unit}_count" in counts:
            counters[f"average_{unit}_per_sequence"] = -(-counts[f"raw_{unit}_count"] // samples)
    if "attention_span" in features:
        counters["vsl_packing_factor"] = round(counts["num_sequences_before_packing"] / samples, 2)
    return dict(sorted(counters.items()))


def tokenizer_outputs(tokenizer: Tokenizer) -> list[Output]:
    """Describe the copy of the tokenizer that every export has."""
    config = msgspec.json.encode(tokenizer.config)
    return [
        SummaryFile(f"{TOKENIZER_FOLDER}/tokenizer.json", lambda counts: tokenizer.json),
        SummaryFile(f"{TOKENIZER_FOLDER}/tokenizer_config.json", lambda counts: config),
    ]


def hdf5_outputs(request: SplitRequest) -> SplitOutputs:
    """Describe a split's rows as HDF5 files, in the sample format that suits them."""
    documents, settings = request.documents, request.rows_with_defaults()
    seq_len = settings.seq_len
    is_shifted = settings.objective != "mlm" and not documents.holds["pairs"]
    if documents.holds["images"] and (settings.packing != "none" or not is_shifted):
        raise CorpusmillError(
            "hdf5 holds images in causal rows of one document. Leave out --packing."
        )
    if is_shifted:  # It takes one more token to give `seq_len` inputs and as many labels.
        settings = changed(settings, seq_len=seq_len + 1)
    rows = RowDataset(documents, settings, request.per_document, needs_target=True)
    format = _sample_format(rows, seq_len)
    source = rows.source
    if documents.holds["images"]:  # A row's last token is no input, so it cannot be an image's.
        source = RowSource(documents, replace(source.layout, image_margin=1))

    samples = Samples(
        source,
        format,
        seed=settings.seed,
        shuffle_seed=settings.seed if request.shuffle else None,
        rows_per_sample=rows.sequences,
    )
    outputs = samples.outputs(request.folder, request.shard_tokens // seq_len)
    sections = _equivalent_config(rows, format, seq_len)
    outputs.append(
        data_params_output(request.folder, sections, format.features, seq_len, Counter())
    )
    return SplitOutputs.of_rows(outputs, source)


def _sample_format(rows: RowDataset, seq_len: int) -> SampleFormat:
    documents, info = rows.documents, rows.documents.tokenizer
    packing = rows.settings.packing
    if rows.sequences > 1:
        return PairFormat(seq_len, info.pad, info.eos)
    if rows.masker:
        return MaskedFormat(
            seq_len,
            info.pad,
            info.eos,
            masking=partial(_mask_as_in_training, rows),
            mask_id=info.roles["mask"],
            use_vsl=packing != "none",
        )
    max_num_img, num_patches = _image_dimensions(documents)
    return ShiftedFormat(
        seq_len,
        info.pad,
        info.eos,
        bos_length=len(info.prefix),
        use_vsl=packing == "best-fit" or (packing == "concat" and documents.holds["examples"] > 0),
        max_num_img=max_num_img,
        num_patches=num_patches,
    )


def _mask_as_in_training(rows: RowDataset, row: PackedRow, seed: int, *key: object) -> Any:
    """Act as a `Masking`. The seed is dropped, since `rows.label` adds the same one."""
    labelled = rows.label([row], *key)
    row.ids[:] = labelled["input_ids"]
    return labelled["labels"]


def _image_dimensions(documents: Documents) -> tuple[int, int]:
    """Return the most images that a document has, and the most positions that an image takes."""
    images = patches = 0
    if documents.holds["images"]:
        for table in documents.tables(1 << 16):
            is_image = table.marks["flags"] & IMAGE > 0
            per_document = np.add.reduceat(is_image.astype(int), table.first_marks)
            images = max(images, int(per_document.max()))
            patches = max(patches, int(table.marks["length"][is_image].max(initial=0)))
    return images, patches


def _equivalent_config(rows: RowDataset, format: SampleFormat, seq_len: int) -> dict[str, Any]:
    """Return the ModelZoo configuration for such rows, as far as readers of the files need it."""
    documents, info = rows.documents, rows.documents.tokenizer
    if documents.holds["pairs"]:
        mode = "dpo"
    elif documents.holds["examples"]:
        mode = "finetuning"
    else:
        mode = "pretraining"
    dataset: dict[str, Any] = {
        "use_vsl": "attention_span" in format.features,
        "is_multimodal": bool(documents.holds["images"]),
    }
    if rows.settings.objective != "causal":
        dataset["training_objective"] = rows.settings.objective
    return {
        "setup": {"mode": mode, "image_dir": documents.manifest.image_dir},
        "processing": {
            "huggingface_tokenizer": info.name,
            "max_seq_length": seq_len,
            "eos_id": info.eos,
            "pad_id": info.pad,
            "vocab_size": rows.vocab_size,
        },
        "dataset": dataset,
    }
