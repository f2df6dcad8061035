"""`prepare` on records that a program hands over."""

import datasets
import numpy as np
import pandas as pd
import pytest
from support import prepare, refusal, sentences, texts_of, write_jsonl

import corpusmill

RECORDS = [{"n": i, "body": text} for i, text in enumerate(sentences(300))]


@pytest.mark.medium
@pytest.mark.parametrize(
    "make",
    [
        lambda: RECORDS,
        lambda: iter(RECORDS),
        lambda: (record | {"n": np.int64(1)} for record in RECORDS),
        lambda: pd.DataFrame(RECORDS).assign(day=pd.Timestamp("2020-01-01")),
        lambda: datasets.Dataset.from_list(RECORDS),
        lambda: datasets.Dataset.from_list(RECORDS[::-1]).select(range(299, -1, -1)),
        lambda: datasets.Dataset.from_list(RECORDS).to_iterable_dataset(),
    ],
)
def test_records_give_the_corpus_of_their_file_and_are_tokenized_once(bpe, make, forbid_tokenizing):
    options = {"chunk_size": "8kB", "workers": 2}
    from_file = prepare(write_jsonl("in.jsonl", RECORDS), bpe, "other")
    assert prepare(make(), bpe, **options).fingerprint == from_file.fingerprint
    forbid_tokenizing()
    assert prepare(make(), bpe, **options).report["up_to_date"]


def test_a_changed_record_is_noticed(bpe):
    prepare(RECORDS, bpe, None)
    corpus = prepare([*RECORDS[:-1], {"body": "new"}], bpe, None, trust_sizes=True)
    assert texts_of(corpus)[-1] == "new"


def test_a_data_sets_transform_applies(bpe):
    data = datasets.Dataset.from_list(RECORDS[:1])
    data.set_transform(lambda batch: {"text": [text.upper() for text in batch["body"]]})
    assert texts_of(prepare(data, bpe)) == [RECORDS[0]["body"].upper()]


def test_a_long_iterator_of_examples_loses_none_to_finding_their_kind(bpe):
    records = ({"prompt": f"{i} " * 200, "completion": "x"} for i in range(4000))
    assert len(prepare(records, bpe)) == 4000


@pytest.mark.medium
def test_mistakes(bpe):
    assert "record 2: it holds a object" in refusal(
        prepare, [{"text": "a"}, {"text": object()}], bpe
    )
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS))
    assert 'data["train"]' in refusal(prepare, splits, bpe)
    assert "Give texts as records" in refusal(prepare, ["This is a text, and no path."], bpe)
    once = ({"text": f"{i} " * 200} for i in range(4000))
    message = refusal(
        corpusmill.pretrain, once, "gpt2", "run", size="tiny", vocab_size=300, quiet=True
    )
    assert "can be read only once" in message
