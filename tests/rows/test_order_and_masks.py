"""The training order, the masks, and how rows are read in that order."""

import copy
import math
import threading
import time
from concurrent.futures import wait
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import prepare, reference, write_jsonl

import corpusmill
from corpusmill._rows.order import Order
from corpusmill._rows.plan import RowPlan
from corpusmill._store import container

MASK = 4


def epoch_of(order, epoch=0):
    return np.array([order.row_at(epoch * order.rows + i) for i in range(order.rows)])


@given(st.integers(1, 1500), st.integers(1, 9), st.integers(-5, 2**70), st.integers(0, 3))
def test_each_epoch_has_every_row_once(rows, block, seed, epoch):
    assert sorted(epoch_of(Order(rows, block, seed), epoch)) == list(range(rows))


def test_the_order_of_one_seed_is_pinned():
    """Stopped runs rely on this order across releases."""
    order = Order(1_000_000, 128, seed=0)
    assert [order.row_at(i) for i in (0, 1, 2, 999_999, 1_000_000)] == [
        132648,
        292783,
        26217,
        264221,
        942377,
    ]


def test_the_order_mixes_well():
    rows = epoch_of(Order(60_000, 128, seed=0))
    assert abs(np.corrcoef(rows[:-1], rows[1:])[0, 1]) < 0.03
    assert abs(np.corrcoef(rows, np.arange(len(rows)))[0, 1]) < 0.15
    batches = rows.reshape(-1, 32)
    assert np.mean([len(set(batch // 128)) for batch in batches]) > 27
    assert np.mean([len(set(batch // 6000)) for batch in batches]) > 9


def test_neighbouring_seeds_and_epochs_share_no_order():
    orders = [epoch_of(Order(1000, 8, seed), epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert all((a == b).mean() < 0.02 for i, a in enumerate(orders) for b in orders[:i])


def test_any_position_is_found_without_the_ones_before(corpus_path):
    def rows():
        return corpusmill.open(corpus_path).rows(256, "mlm", seed=3)

    count = len(rows())
    whole, late = list(rows().shuffled(2 * count)), rows().shuffled(6, start=count - 3)
    for ours, theirs in zip(late, whole[count - 3 :], strict=False):
        assert all((ours[name] == theirs[name]).all() for name in ours)
    # Each epoch masks the same text in another way.
    assert len({row["labels"].tobytes() for row in whole}) == 2 * count


def test_shuffled_rows_come_in_long_reads(corpus_path, monkeypatch):
    rows, reads, real = corpusmill.open(corpus_path).rows(64), [], container.read_bytes
    monkeypatch.setattr(container, "read_bytes", lambda *args: reads.append(args) or real(*args))
    assert len(list(rows.shuffled())) > 2000
    assert len(reads) < 12


@pytest.mark.parametrize("whole_word", [False, True])
def test_masking_is_80_10_10_of_15_percent(corpus_path, whole_word):
    rows = corpusmill.open(corpus_path).rows(256, "mlm", whole_word=whole_word)
    ids, labels = (np.stack([row[name] for row in rows]) for name in ("input_ids", "labels"))
    chosen = labels != -100
    text = np.where(chosen, labels, ids) > MASK
    assert chosen.any(1).all()
    assert not (chosen & ~text).any()
    assert chosen.sum() / text.sum() == pytest.approx(0.15, abs=0.005)
    assert (ids[chosen] == MASK).mean() == pytest.approx(0.8, abs=0.02)
    assert (ids[chosen] == labels[chosen]).mean() == pytest.approx(0.1, abs=0.015)
    assert (ids[chosen] >= MASK).all()


def test_the_masks_of_one_seed_are_pinned(bpe):
    write_jsonl("in.jsonl", [{"ids": list(range(10, 50))}])
    row = prepare("in.jsonl", bpe, ids_key="ids").rows(42, "mlm").shuffled()[0]
    assert row["input_ids"][row["labels"] != -100].tolist() == [4, 4, 4, 4, 4, 4]
    assert row["labels"][row["labels"] != -100].tolist() == [12, 26, 40, 44, 46, 49]


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_whole_words_are_masked_together(request, kind):
    folder = request.getfixturevalue(kind)
    text = "the unbelievable interpreter is misconfigured, and zigzagging programmers know"
    encoding = reference(folder).encode(text)
    words = [text[:end].count(" ") for _, end in encoding.offsets]
    words = np.array([-1 if t == "," else w for t, w in zip(encoding.tokens, words, strict=True)])[
        1:-1
    ]
    rows = prepare(write_jsonl("in.jsonl", [text]), folder).rows(
        len(encoding), "mlm", whole_word=True
    )
    seen = set()
    for row in rows.shuffled(100):
        chosen = (row["labels"] != -100)[1:-1]
        assert not set(words[chosen]) & set(words[~chosen])
        seen |= set(words[chosen])
    assert len(seen) == 10 < len(words) - 8


@pytest.mark.medium
@given(
    st.sampled_from([("concat", "split"), *product(["best-fit", "none"], ["split", "cut"])]),
    st.integers(6, 300),
    st.integers(0, 3),
    st.booleans(),
)
def test_plain_rows_equal_labelled_ones(corpus_path, framed, way, length, gap, has_bos):
    """The fast path of `PlainReader` gives what packing and labelling each row gives."""
    corpus = corpusmill.open(framed if has_bos else corpus_path)
    rows = corpus.rows(length, "causal", packing=way[0], gap=gap, too_long=way[1])
    order = rows.shuffled(60, start=max(0, len(rows) - 30))
    for index, row in enumerate(order.__getitems__(range(60))):
        expected = rows[order._order.row_at(order._start + index)]
        assert {k: (v.dtype, v.tolist()) for k, v in row.items()} == {
            k: (v.dtype, v.tolist()) for k, v in expected.items()
        }


@pytest.fixture(scope="module")
def framed(tmp_path_factory, prose_file, wordpiece):
    return prepare(prose_file, wordpiece, tmp_path_factory.mktemp("framed")).path


def test_a_batch_that_a_collator_has_changed_is_collated_as_it_is(corpus_path):
    rows = corpusmill.open(corpus_path).rows(32)
    batch = rows.shuffled().__getitems__([0, 1, 2, -1])
    batch[1]["labels"] = np.full(32, 7)
    batch[2]["input_ids"][0] = 9
    for given_rows in (batch, copy.deepcopy(batch)):
        collated = rows.collate(given_rows)
        assert (collated["labels"][1] == 7).all()
        assert collated["input_ids"][2, 0] == 9
    batch.pop(0)
    assert rows.collate(batch)["input_ids"].tolist() == [r["input_ids"].tolist() for r in batch]
    with pytest.raises(IndexError):
        rows.shuffled(5).__getitems__([5])


def noted_reads(monkeypatch, first_read_seconds):
    """Return a list that gets each row block's first row, and whether the caller waited for it."""
    monkeypatch.setattr("corpusmill._rows.order._BLOCK_TOKENS", 128)
    fetched, pieces = [], RowPlan.pieces

    def noting(plan, first, stop):
        time.sleep(0 if fetched else first_read_seconds)
        fetched.append((first, threading.current_thread() is threading.main_thread()))
        return pieces(plan, first, stop)

    monkeypatch.setattr(RowPlan, "pieces", noting)
    return fetched


@pytest.mark.medium
def test_no_thread_reads_while_no_read_is_slow(corpus_path, monkeypatch):
    monkeypatch.setattr("corpusmill._base.prefetch._SLOW", math.inf)
    fetched = noted_reads(monkeypatch, 0)
    list(corpusmill.open(corpus_path).rows(16).shuffled())
    assert {is_waited_for for _, is_waited_for in fetched} == {True}


@pytest.mark.parametrize("step", [1, 3])
def test_blocks_of_a_slow_drive_are_read_ahead_and_once(corpus_path, monkeypatch, step):
    fetched = noted_reads(monkeypatch, 0.02)
    order = corpusmill.open(corpus_path).rows(16).shuffled()
    for index in range(0, len(order), step):
        order[index]
        # The worst slow drive would have finished by the next step.
        wait(order._reader._prefetcher._coming.values())
    assert len(fetched) == len({first for first, _ in fetched}) > 500
    assert sum(is_waited_for for _, is_waited_for in fetched) < 0.02 * len(fetched)
    fetched.clear()
    order = corpusmill.open(corpus_path).rows(16).shuffled()
    for index in (9000, 50, 7000, 20):
        order[index]
    assert len(fetched) <= 4
