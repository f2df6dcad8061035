"""Parquet, Arrow and data sets: only the wanted columns are read, with no object a text."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from corpusmill._read import fields
from corpusmill._read.blocks import BLOCK, JSON, TEXT, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.streams import Stream, random_access

_SAMPLE_ROWS = 32
_MOST_ROWS = 4096


def read_parquet(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    import pyarrow.parquet as pq

    file.unit = "row"
    with random_access(stream) as source:
        # Without these two settings a whole row group is held, and one can be gigabytes.
        parquet = pq.ParquetFile(source, buffer_size=BLOCK, pre_buffer=False)
        schema = _flat(parquet.schema_arrow.empty_table(), file).schema

        def sample() -> list[Any]:
            first = next(parquet.iter_batches(_SAMPLE_ROWS, columns=_textual(schema)), None)
            return list(_flat(first, file).to_pylist()) if first else []

        columns = _columns(schema, sample, file)
        batches = _parquet_batches(parquet, columns, file)
        yield from _blocks((_flat(batch, file) for batch in batches), file)


def _flat(table: Any, file: InputFile) -> Any:
    """Each field of a struct as a column under its dotted name. A hook gets records as they are."""
    is_kept = file.wanted.whole and not file.wanted.keys
    while not is_kept and any(map(pa.types.is_struct, table.schema.types)):
        table = pa.table(table).flatten()
    return table


def _select(table: Any, names: list[str]) -> Any:
    """By position, since columns that are not wanted may share a name."""
    return table.select([table.schema.names.index(name) for name in names])


def _parquet_batches(parquet: Any, columns: list[str], file: InputFile) -> Iterator[Any]:
    before = 0
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        size = sum(
            column.total_uncompressed_size
            for column in map(group.column, range(group.num_columns))
            if f"{column.path_in_schema}.".startswith(tuple(f"{name}." for name in columns))
        )
        if size > (file.limit + BLOCK) * group.num_rows > 0:
            raise file.error(f"{file.too_large}.", before + 1)
        rows = min(max(BLOCK * group.num_rows // (size + 1), 1), _MOST_ROWS)
        # A dictionary makes repeated texts look small, so the first batch is a cautious one.
        probe = next(parquet.iter_batches(min(rows, 8), [number], columns, use_threads=False), None)
        if probe:
            rows = min(rows, max(BLOCK * len(probe) // (probe.nbytes + 1), 1))
        yield from parquet.iter_batches(rows, [number], columns, use_threads=False)
        before += group.num_rows


def read_arrow(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    is_indexed = stream.peek(6) == b"ARROW1"
    with random_access(stream) as source:
        if is_indexed:
            reader = pa.ipc.open_file(source)
            yield from read_tables(map(reader.get_batch, range(reader.num_record_batches)), file)
        else:
            yield from read_tables(pa.ipc.open_stream(source), file)


def read_tables(tables: Iterable[Any], file: InputFile) -> Iterator[RecordBlock]:
    file.unit = "row"
    columns: list[str] = []

    def slices() -> Iterator[Any]:
        for table in filter(len, tables):
            table = _flat(table, file)
            if not columns:
                first = _select(table, _textual(table.schema)).slice(0, _SAMPLE_ROWS)
                columns.extend(_columns(table.schema, first.to_pylist, file))
            table = _select(table, columns)
            rows = min(max(BLOCK * len(table) // (table.nbytes + 1), 1), _MOST_ROWS)
            yield from (table.slice(at, rows) for at in range(0, len(table), rows))

    return _blocks(slices(), file)


def _is_string(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary")


def _textual(schema: Any) -> list[str]:
    return [c.name for c in schema if _is_string(c.type) and "binary" not in str(c.type)]


def _columns(schema: Any, sample: Callable[[], list[Any]], file: InputFile) -> list[str]:
    names, keys = schema.names, file.wanted.keys
    if not keys and file.wanted.whole:
        return list(dict.fromkeys(names))
    if not keys and "text" not in names:
        textual = _textual(schema)
        others = {name: 0 for name in names if name not in textual}
        samples = [record | others for record in sample() or [dict.fromkeys(textual)]]
        keys = (fields.find_text(samples, file),)
    columns = []
    for key in keys or ("text",):
        # A path may go on into a list.
        paths = [key, *(key[:at] for at in range(len(key) - 1, 0, -1) if key[at] == ".")]
        name = next(filter(None, (fields.match(names, path) for path in paths)), None)
        if name is None:
            raise file.error(f"{fields.missing_field_message(key, names)}.")
        columns.append(name)
    if not file.wanted.whole:
        file.key = key
    elif mask := fields.match(names, fields.MASK):
        columns.append(mask)
    return list(dict.fromkeys(columns))


def _blocks(batches: Iterable[Any], file: InputFile) -> Iterator[RecordBlock]:
    row = 1
    for batch in batches:
        column = batch.column(0)
        if not file.wanted.whole and _is_string(column.type):
            yield _texts(column, row, file)
        else:
            gatherer = BlockBuilder(file)
            for number, record in enumerate(batch.to_pylist(), start=row):
                try:
                    plain = {
                        k: v.decode() if isinstance(v, bytes) else v for k, v in record.items()
                    }
                except UnicodeDecodeError:
                    if file.wanted.keys:
                        gatherer.bad(number, "invalid-encoding", "a field is not UTF-8. Mend it")
                        continue
                    plain = record  # a hook may not want that field; it gets it in base64
                gatherer.add(msgspec.json.encode(plain, enc_hook=str), number, JSON)
            yield gatherer.take()
        row += len(batch)


def _texts(column: Any, row: int, file: InputFile) -> RecordBlock:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    # Casting and filling load Arrow's compute functions, which takes 0.1 s.
    if column.null_count or str(column.type) not in ("string", "large_string"):
        column = column.cast(pa.large_binary()).fill_null(b"")
    _, offset_buffer, data = column.buffers()
    width = np.int32 if str(column.type) == "string" else np.int64
    offsets = np.frombuffer(offset_buffer, width)[column.offset : column.offset + len(column) + 1]
    lengths = np.diff(offsets).astype(np.int64)
    if lengths.max(initial=0) > file.limit:
        gatherer = BlockBuilder(file)
        for number, (start, length) in enumerate(zip(offsets, lengths, strict=False), start=row):
            gatherer.add(
                data[start : start + min(length, file.limit + 1)].to_pybytes(), number, TEXT
            )
        return gatherer.take()
    table = np.column_stack([lengths, np.arange(len(column)) + row, np.full(len(column), TEXT)])
    return RecordBlock(file, data[offsets[0] : offsets[-1]].to_pybytes() if data else b"", table)
