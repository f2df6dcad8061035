"""The examples in the docstrings of `_rows` and `_store` are what the code does."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import prepare

import corpusmill
from corpusmill._rows import order, planning, truncation
from corpusmill._rows.packing import PACKERS, ConcatPacker, PackingInput
from corpusmill._store.container import ContainerWriter

LETTERS = {0: "<", 1: "_", 2: ">", -100: "-"} | dict(enumerate("abcdefghi", start=10))


def corpus_of(texts, tokenizer, out="corpus"):
    id_of = {letter: id for id, letter in LETTERS.items()}
    records = [{"ids": [id_of[letter] for letter in text]} for text in texts]
    return prepare(records, tokenizer, out, ids_key="ids")


def spelt(ids):
    return " ".join(LETTERS[id] for id in ids)


def test_three_documents_become_two_rows(bpe):
    rows = corpus_of(["abc", "defgh", "i"], bpe).rows(8)
    pieces, borders = rows._dataset.source.plan.pieces(0, 2)
    assert borders == [0, 2, 4]
    assert (pieces["source"] >> planning.FLAG_BITS).tolist() == [0, 1, 1, 2]
    assert pieces[["start", "length"]].tolist() == [(0, 3), (3, 2), (5, 3), (8, 1)]
    assert pieces["head"].tolist() == [[0, 1], [0, 1], [1, 1], [0, 1]]
    assert pieces["tail"].tolist() == [[0, 1], [0, 0], [0, 1], [0, 1]]
    for name in ("input_ids", "labels"):
        assert "     ".join(spelt(row[name]) for row in rows) in planning.__doc__
    assert "     ".join(" ".join(map(str, row["position_ids"])) for row in rows) in planning.__doc__
    assert [rows.account[n] for n in ("stored", "in_rows", "added", "targets")] == [9, 9, 6, 11]


def test_a_stored_bos_is_not_doubled(bpe):
    rows = corpus_of(["abc", "<abc"], bpe).rows(5)
    assert [spelt(row["input_ids"]) for row in rows] == ["< a b c >"] * 2


@pytest.mark.parametrize(
    ("packing", "expected"),
    [
        ("concat", [[7, 3], [3, 3, 4]]),
        ("best-fit", [[7, 3], [6, 4]]),
        ("none", [[7], [6], [3], [4]]),
    ],
)
def test_the_three_packings(packing, expected):
    pieces = PACKERS[packing](10).pack(PackingInput(np.array([7, 6, 3, 4]), np.zeros(4, int), {}))
    assert [pieces.lengths[pieces.rows == row].tolist() for row in range(len(expected))] == expected


def test_the_longest_fields_lose_most():
    assert truncation._common_limit(np.array([2, 10, 7]), 11) == 4
    assert truncation._shared_evenly(np.array([2, 10, 7]), 11).tolist() == [2, 5, 4]


def test_the_order_of_eight_rows(monkeypatch):
    monkeypatch.setattr(order, "WINDOW", 2)
    for cached in ("_windows", "_shuffled_rows"):  # Other tests must not find these results.
        monkeypatch.setattr(order, cached, getattr(order, cached).__wrapped__)
    rows = order.Order(rows=8, block=2, seed=0).rows_at(range(8))
    assert "  |  ".join(" ".join(map(str, half)) for half in np.split(rows, 2)) in order.__doc__


def test_a_mixture_of_three(bpe):
    parts = [corpus_of([letter], bpe, letter).rows(3) for letter in "abc"]
    mixture = corpusmill.mix(dict(zip(parts, (2, 1, 1), strict=True)))._mixture
    located = ["ABC"[part] + str(position) for part, position in map(mixture.locate, range(8))]
    assert located == ["C0", "A0", "B0", "A1", "C1", "A2", "B1", "A3"]


def test_the_keys_of_rows_and_positions(corpus_path):
    rows = corpusmill.open(corpus_path).rows(64, "mlm")._dataset
    assert (rows[7]["labels"] == rows.label(rows.pack(7), "row", 7)["labels"]).all()
    at_position = rows.label(rows.pack_at(7), "position", 7)
    assert (rows.shuffled()[7]["labels"] == at_position["labels"]).all()


def test_the_bytes_of_a_container():
    writer = ContainerWriter(file := io.BytesIO())
    writer.append("ids", np.array([7, 8, 9], np.uint16))
    writer.append("offsets", np.array([0, 3], np.int64))
    writer.finish({})
    data = file.getvalue()
    footer = b'{"size":22,"arrays":{"ids":["<u2",0,3],"offsets":["<i8",6,2]},"about":{}}'
    assert (data[30:103], data[103], data[127:]) == (footer, 73, b"cmill\r\n1")


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 5))), max_size=4),
    st.integers(6, 12),
)
def test_concat_gives_the_same_pieces_unit_by_unit_as_piece_by_piece(groups, seq_len):
    quick, plain = ConcatPacker(seq_len), ConcatPacker(seq_len)
    for units in groups:
        group = PackingInput(*np.array(units, np.int64).reshape(-1, 2).T, image_runs={})
        assert np.array_equal(quick.pack(group), plain._pack_piece_by_piece(group))
