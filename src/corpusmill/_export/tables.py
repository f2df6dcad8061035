"""The formats that hold rows as Hugging Face lays them out: Parquet, and SageMaker's JSON."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import deflate
import msgspec
import numpy as np

from corpusmill._export.outputs import slices
from corpusmill._rows.dataset import SIDES, Row, RowDataset
from corpusmill._rows.masking import IGNORED

_GROUP_TOKENS = 1 << 20
RowAt = Callable[[int], Row]


def _groups(rows: RowDataset, row_at: RowAt, positions: range) -> Iterator[list[Row]]:
    size = _GROUP_TOKENS // rows.settings.seq_len
    return (list(map(row_at, group)) for group in slices(positions, size))


def write_sagemaker(rows: RowDataset, row_at: RowAt, positions: range, path: Path) -> None:
    with path.open("wb") as file:
        for group in _groups(rows, row_at, positions):
            lines = [
                {name: row[name].tolist() for name in ("input_ids", "attention_mask")}
                for row in group
            ]
            file.write(deflate.gzip_compress(msgspec.json.Encoder().encode_lines(lines), 1))


def write_parquet(
    rows: RowDataset,
    columns_of: Callable[[Row], dict[str, Any]],
    row_at: RowAt,
    positions: range,
    path: Path,
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(name: str, values: list[Any]) -> Any:
        if not isinstance(values[0], np.ndarray):
            return pa.array(values, pa.list_(pa.string()) if name == "image_paths" else pa.string())
        offsets = np.cumsum([0, *map(len, values)]).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, np.concatenate(values).astype(np.int32))

    writer = None
    try:
        for group in _groups(rows, row_at, positions):
            records = list(map(columns_of, group))
            table = pa.table(
                {name: column(name, [r[name] for r in records]) for name in records[0]}
            )
            writer = writer or pq.ParquetWriter(path, table.schema, compression="zstd")
            writer.write_table(table)
    finally:
        if writer:
            writer.close()


def row_columns(row: Row) -> dict[str, Any]:
    """TRL keeps packed documents apart by `seq_lengths`, in which padding is one more."""
    is_real = row["attention_mask"] == 1
    begins = np.where(is_real, row["position_ids"] == 0, np.roll(is_real, 1))
    return row | {"seq_lengths": np.diff(np.flatnonzero(begins), append=len(is_real))}


def pair_columns(coder: Any, prefix: list[int], row: Row) -> dict[str, Any]:
    """TRL's collator takes the ids. Its DPOTrainer takes only text, and tokenizes that again."""
    targets = {side: np.flatnonzero(row[f"{side}_labels"] != IGNORED) for side in SIDES}
    border = min(int(places[0]) for places in targets.values())
    ids = {"prompt": row["chosen_input_ids"][:border]}
    ids |= {side: row[f"{side}_input_ids"][border : targets[side][-1] + 1] for side in SIDES}
    asked = ids["prompt"].tolist()
    asked = asked[len(prefix) :] if asked[: len(prefix)] == prefix else asked
    texts = {"prompt": coder.decode(asked, False)}
    for side in SIDES:  # with the prompt, since a decoder may drop a leading space
        texts[side] = coder.decode(asked + ids[side].tolist(), False).removeprefix(texts["prompt"])
    return texts | {f"{name}_ids": found for name, found in ids.items()}


def columns_for(rows: RowDataset) -> Callable[[Row], dict[str, Any]]:
    if rows.sequences == 1:
        return row_columns
    from tokenizers import Tokenizer

    tokenizer = rows.documents.load_tokenizer()
    return partial(pair_columns, Tokenizer.from_buffer(tokenizer.json), tokenizer.info.prefix)
