"""The same records give the same corpus, whatever holds them."""

import csv
import json
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from marked import marked_text
from support import prepare, sentences, texts_of, write_jsonl

WORDS = st.text(st.sampled_from("ab \"',;\t\n\\ğ{[1漢"), min_size=1, max_size=12).filter(str.strip)
ARGUMENTS = st.fixed_dictionaries({}, optional={"day": WORDS, "n": st.integers(0, 9)}).filter(bool)
CALL = st.builds(lambda x: [{"function": {"name": "f", "arguments": x}}], ARGUMENTS)
QUESTION = st.fixed_dictionaries({"role": st.just("user"), "content": WORDS})
ANSWER = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": WORDS}, optional={"tool_calls": CALL}
)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.arguments | tojson(sort_keys=True) }}{% endfor %}</s>{% endfor %}"
)
KINDS = {
    "texts": (st.fixed_dictionaries({"id": st.integers(0, 99), "text": WORDS}), {}),
    "fields": (
        st.fixed_dictionaries({"who": WORDS, "age": st.integers(0, 99), "said": WORDS}),
        {"template": "{who} ({age}): {said}", "train_on": "said"},
    ),
    "chats": (
        st.fixed_dictionaries({"messages": st.tuples(QUESTION, ANSWER).map(list)}),
        {"chat_template": TEMPLATE},
    ),
}


def holders(records):
    table = pa.Table.from_pylist(records)
    pq.write_table(table, "in.parquet")
    with pa.ipc.new_file("in.arrow", table.schema) as writer:
        writer.write(table)
    with open("in.csv", "w", newline="", encoding="utf-8") as file:
        values = ([record[name] for name in records[0]] for record in records)
        cells = ([json.dumps(v) if type(v) is list else v for v in row] for row in values)
        csv.writer(file).writerows([records[0], *cells])
    files = [write_jsonl("in.jsonl", records), "in.csv", "in.parquet", "in.arrow"]
    return [*files, datasets.Dataset.from_list(records)]


def content(inputs, tokenizer, **options):
    shutil.rmtree("corpus", ignore_errors=True)
    corpus = prepare(inputs, tokenizer, engine="reference", **options)
    return [(corpus[i].tolist(), corpus.spans(i)) for i in range(len(corpus))]


@pytest.mark.medium
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15, phases=[Phase.generate])  # Shrinking would take minutes.
@given(data=st.data())
def test_json_lines_csv_parquet_arrow_and_a_data_set_agree(bpe, kind, data):
    record, options = KINDS[kind]
    records = data.draw(st.lists(record, min_size=1, max_size=5))
    first, *others = (content(inputs, bpe, **options) for inputs in holders(records))
    assert len(first) == len(records)
    assert others == [first] * 4


def test_messages_of_arrows_json_type(bpe):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "id": 1}]
    texts = pa.array(map(json.dumps, messages), pa.string()).cast(pa.json_())
    pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, 2], texts)}), "in.parquet")
    assert marked_text(prepare("in.parquet", bpe, chat_template="plain"), 0).endswith("«A</s>»")


@pytest.mark.medium
def test_what_a_later_map_leaves_in_a_saved_data_set_is_not_read(bpe):
    datasets.Dataset.from_dict({"text": sentences(3)}).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda record: {"text": record["text"].upper()})
    (left,) = Path("saved").glob("cache-*.arrow")
    corpus = prepare("saved", bpe)
    assert texts_of(corpus) == sentences(3)
    assert "later `map`" in corpus.report["passed_over"][str(left)]
