"""The formats that hold rows as Hugging Face lays them out: Parquet, and SageMaker's JSON."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import deflate
import msgspec
import numpy as np

from corpusmill._export.outputs import (
    Output,
    SplitOutputs,
    SplitRequest,
    WholeFile,
    even_shards,
    slices,
)
from corpusmill._rows.dataset import SIDES, Row, RowDataset
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.settings import RowSettings

_GROUP_TOKENS = 1 << 20  # A Parquet row group, or a gzip member, holds about this many tokens.
_RowToColumns = Callable[[Row], dict[str, Any]]


class _ShardedRows:
    """A split's rows in the order of the export, divided into shards."""

    def __init__(self, request: SplitRequest, settings: RowSettings) -> None:
        rows = RowDataset(request.documents, settings, request.per_document, needs_target=True)
        self.dataset = rows
        self._row_at = rows.shuffled().__getitem__ if request.shuffle else rows.sequential_getter()
        name = "train" if settings.split == "all" else settings.split
        shards = even_shards(len(rows), request.shard_tokens // rows.settings.seq_len)
        self.shards_by_stem = {
            f"{name}-{number:05}-of-{len(shards):05}": shard for number, shard in enumerate(shards)
        }

    def groups(self, shard: range) -> Iterator[list[Row]]:
        """Yield a shard's rows, as many at a time as are written together."""
        for group in slices(shard, _GROUP_TOKENS // self.dataset.settings.seq_len):
            yield [self._row_at(position) for position in group]


def sagemaker_outputs(request: SplitRequest) -> SplitOutputs:
    """Describe shards of gzipped JSON lines, as SageMaker's GPT-2 example reads them."""
    rows = _ShardedRows(request, request.rows_with_defaults(objective="causal"))
    outputs: list[Output] = [
        WholeFile(f"{request.folder}{stem}.json.gz", partial(_write_sagemaker, rows, shard))
        for stem, shard in rows.shards_by_stem.items()
    ]
    return SplitOutputs.of_rows(outputs, rows.dataset.source)


def _write_sagemaker(rows: _ShardedRows, shard: range, path: Path) -> None:
    with path.open("wb") as file:
        for group in rows.groups(shard):
            lines = [
                {name: row[name].tolist() for name in ("input_ids", "attention_mask")}
                for row in group
            ]
            file.write(deflate.gzip_compress(msgspec.json.Encoder().encode_lines(lines), 1))


def parquet_outputs(request: SplitRequest) -> SplitOutputs:
    """Describe Parquet shards with the names that `datasets` looks for and the columns of TRL."""
    settings = request.rows_with_defaults()
    rows = _ShardedRows(request, settings)
    # Given a mask, `transformers` ignores the positions that keep packed documents apart. Causal
    # rows need none, since no token looks ahead to its padding.
    has_mask = settings.packing == "none" or settings.objective == "mlm"
    columns_of: _RowToColumns = partial(_row_columns, has_mask)
    if rows.dataset.sequences > 1:
        from tokenizers import Tokenizer

        tokenizer = request.documents.load_tokenizer()
        decoder = Tokenizer.from_buffer(tokenizer.json)
        columns_of = partial(_pair_columns, decoder, tokenizer.info.prefix)
    outputs: list[Output] = [
        WholeFile(f"{stem}.parquet", partial(_write_parquet, rows, columns_of, shard))
        for stem, shard in rows.shards_by_stem.items()
    ]
    return SplitOutputs.of_rows(outputs, rows.dataset.source)


def _write_parquet(rows: _ShardedRows, columns_of: _RowToColumns, shard: range, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(name: str, values: list[Any]) -> Any:
        if not isinstance(values[0], np.ndarray):
            return pa.array(values, pa.list_(pa.string()) if name == "image_paths" else pa.string())
        offsets = np.cumsum([0, *map(len, values)]).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, np.concatenate(values).astype(np.int32))

    writer = None
    try:
        for group in rows.groups(shard):
            cells = [columns_of(row) for row in group]
            table = pa.table(
                {name: column(name, [row[name] for row in cells]) for name in cells[0]}
            )
            if writer is None:  # The first group gives the schema.
                writer = pq.ParquetWriter(path, table.schema, compression="zstd")
            writer.write_table(table)
    finally:
        if writer is not None:
            writer.close()


def _row_columns(has_mask: bool, row: Row) -> dict[str, Any]:
    """Add `seq_lengths`, by which TRL keeps packed documents apart.

    A run of padding counts as one more sequence, so that the lengths add up to the row's.
    """
    is_token = row["attention_mask"] == 1
    follows_token = np.roll(is_token, 1)
    is_start = np.where(is_token, row["position_ids"] == 0, follows_token)
    columns = {name: row[name] for name in row if has_mask or name != "attention_mask"}
    return columns | {"seq_lengths": np.diff(np.flatnonzero(is_start), append=len(is_token))}


def _pair_columns(decoder: Any, bos: list[int], row: Row) -> dict[str, Any]:
    """Return a preference pair's prompt and answers, both as text and as ids.

    TRL's collator takes the ids. Its DPOTrainer takes only text, which it tokenizes again.
    """
    targets = {side: np.flatnonzero(row[f"{side}_labels"] != IGNORED) for side in SIDES}
    prompt_length = min(int(indices[0]) for indices in targets.values())
    ids = {"prompt": row["chosen_input_ids"][:prompt_length]}
    for side in SIDES:
        ids[side] = row[f"{side}_input_ids"][prompt_length : targets[side][-1] + 1]

    prompt = ids["prompt"].tolist()
    if prompt[: len(bos)] == bos:
        prompt = prompt[len(bos) :]
    texts = {"prompt": decoder.decode(prompt, skip_special_tokens=False)}
    for side in SIDES:
        # The answer is decoded together with the prompt, since a decoder may drop a leading space.
        whole = decoder.decode(prompt + ids[side].tolist(), skip_special_tokens=False)
        texts[side] = whole.removeprefix(texts["prompt"])
    return texts | {f"{name}_ids": values for name, values in ids.items()}
