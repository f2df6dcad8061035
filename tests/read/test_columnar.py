from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import refusal, sentences

TEXTS = sentences(50)


def save(name, table):
    if name.endswith(".parquet"):
        pq.write_table(table, name, row_group_size=20)
        return name
    with (pa.ipc.new_stream if "stream" in name else pa.ipc.new_file)(name, table.schema) as out:
        out.write_table(table, max_chunksize=20)
    return name


@pytest.mark.parametrize("name", ["in.parquet", "file.arrow", "stream.arrow"])
@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())]
)
def test_every_kind_of_string_column(read, name, kind):
    table = pa.table({"id": range(51), "Body": pa.array([*TEXTS, None], kind)})
    assert read(save(name, table)) == TEXTS
    assert read.report["skipped"] == {"empty": 1}


def test_a_nested_field(read):
    table = pa.table({"doc": [{"body": text, "n": 1} for text in TEXTS]})
    assert read(save("in.parquet", table), text_key="doc.body") == read("in.parquet") == TEXTS


def test_a_bad_record_has_its_row(read):
    save("in.parquet", pa.table({"text": [*TEXTS, "long " * 300]}))
    assert refusal(read, "in.parquet", max_record_size="1kB").startswith("in.parquet, row 51: ")


def test_a_wrong_column_lists_the_right_ones(read):
    save("in.parquet", pa.table({"a": TEXTS, "b": TEXTS}))
    assert "The fields are a, b" in refusal(read, "in.parquet", text_key="c")
    assert "The fields are a, b" in refusal(read, "in.parquet")


@pytest.mark.parametrize("name", ["in.parquet", "file.arrow", "stream.arrow"])
def test_a_truncated_file_is_refused(read, name):
    whole = Path(save(name, pa.table({"text": TEXTS}))).read_bytes()
    assert "cut short or damaged" in refusal(read, name, whole[:-300], on_error="skip")


@pytest.mark.parametrize("name", ["in.parquet", "file.arrow"])
def test_side_columns_do_not_matter(read, name):
    times = pa.array([2**62], pa.timestamp("us"))
    meta = pa.StructArray.from_arrays([pa.array(["a b c"]), times], ["body", "time"])
    save(name, pa.table([meta, pa.array([1]), pa.array([b"raw"])], ["meta", "n", "bytes"]))
    assert read(name) == read(name, text_key="meta.body") == ["a b c"]
    assert read(name, template="{meta.body} {bytes}") == ["a b c raw"]


def test_side_columns_may_share_a_name(read):
    assert read(save("file.arrow", pa.table([["a"], ["x"], ["y"]], ["text", "m", "m"]))) == ["a"]
