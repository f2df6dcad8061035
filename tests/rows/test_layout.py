"""Every token is in exactly one row."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import hub_tokenizer, prepare, prose, refusal, sentences, write_jsonl

import corpusmill
from corpusmill._rows import plan, planning

BOS, PAD, EOS, MASK = 0, 1, 2, 4


def corpus_of(documents, tokenizer, **options):
    path = write_jsonl("in.jsonl", [{"ids": ids} for ids in documents])
    return prepare(path, tokenizer, ids_key="ids", engine="reference", **options)


def pieces_of(row):
    """Return the ids of each of a row's pieces, with the masks taken off again."""
    ids = np.where(row["labels"] == -100, row["input_ids"], row["labels"])
    real = row["attention_mask"] == 1
    assert (row["input_ids"][~real] == PAD).all()
    assert (row["labels"][~real] == -100).all()
    positions = row["position_ids"][real]
    starts = np.flatnonzero(positions == 0)[1:]
    assert all((part == np.arange(len(part))).all() for part in np.split(positions, starts))
    return [part.tolist() for part in np.split(ids[real], starts)]


@settings(max_examples=150)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=14),
    seq_len=st.integers(3, 45),
    packing=st.sampled_from(["concat", "best-fit", "none"]),
    objective=st.sampled_from(["causal", "mlm"]),
    group=st.sampled_from([1, 3, 4096]),
    gap=st.sampled_from([0, 0, 2]),
)
def test_every_token_is_in_exactly_one_row(
    bpe, monkeypatch, tmp_path, lengths, seq_len, packing, objective, group, gap
):
    monkeypatch.setattr(planning, "GROUP", group)
    for stale in tmp_path.glob("corpus/plans/*"):
        stale.unlink()
    ends = np.cumsum(lengths) + 10
    documents = [list(range(end - n, end)) for end, n in zip(ends.tolist(), lengths, strict=True)]
    rows = list(corpus_of(documents, bpe).rows(seq_len, objective, packing, gap=gap))
    assert all(array.shape == (seq_len,) for row in rows for array in row.values())
    pieces = [piece for row in rows for piece in pieces_of(row)]
    if objective == "mlm":
        assert all((piece[0], piece[-1]) == (BOS, EOS) and len(piece) > 2 for piece in pieces)
        pieces, room = [piece[1:-1] for piece in pieces], seq_len - 2
    else:
        documents, room = [[BOS, *ids, EOS] for ids in documents], seq_len
        for row in rows:
            is_target = (row["position_ids"] > 0) & (row["attention_mask"] == 1)
            assert (row["labels"] == np.where(is_target, row["input_ids"], -100)).all()
    if packing == "concat":
        assert [i for piece in pieces for i in piece] == [i for ids in documents for i in ids]
        slack = seq_len - room + gap
        assert all(row["attention_mask"][-slack - 1 :].any() for row in rows[:-1])
    else:
        cut = [tuple(ids[at : at + room]) for ids in documents for at in range(0, len(ids), room)]
        assert Counter(map(tuple, pieces)) == Counter(cut)
    if packing == "none":
        assert len(rows) == len(pieces)
    for row in rows:
        later_starts = np.flatnonzero((row["position_ids"] == 0) & (row["attention_mask"] == 1))[1:]
        assert not any(row["attention_mask"][at - gap : at].any() for at in later_starts)


def test_best_fit_takes_the_tightest_row(bpe):
    rows = corpus_of([[9] * (n - 2) for n in (7, 3, 6, 4, 5, 5)], bpe).rows(10, packing="best-fit")
    assert [sorted(map(len, pieces_of(row))) for row in rows] == [[3, 7], [4, 6], [5, 5]]


@pytest.mark.medium
@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_rows_do_not_depend_on_chunks(bpe, packing):
    write_jsonl("in.jsonl", sentences(5000))
    a, b = (
        prepare("in.jsonl", bpe, size, chunk_size=size).rows(300, "mlm", packing, split="train")
        for size in ("7kB", "9MB")
    )
    for ours, theirs in zip(a.shuffled(), b.shuffled(), strict=True):
        assert all((ours[name] == theirs[name]).all() for name in ours)


def test_gpt2_gets_one_eos_and_no_bos():
    name = "openai-community/gpt2"
    hub_tokenizer(name)
    write_jsonl("in.jsonl", ["Hello world", "Bye<|endoftext|>"])
    row = prepare("in.jsonl", name, special_tokens="parse").rows(8)[0]
    assert row["input_ids"].tolist() == [15496, 995, 50256, 3886, 68, 50256, 50256, 50256]
    assert row["labels"].tolist() == [-100, 995, 50256, -100, 68, 50256, -100, -100]
    assert row["attention_mask"].tolist() == [1] * 6 + [0] * 2
    assert "has no mask token" in refusal(corpusmill.open("corpus").rows, 8, "mlm")


def test_the_split_goes_by_content(bpe):
    def sides(texts):
        corpus = prepare(write_jsonl("in.jsonl", texts), bpe)
        return [
            {tuple(pieces_of(row)[0]) for row in corpus.rows(200, packing="none", split=split)}
            for split in ("train", "validation")
        ]

    texts = sentences(3000)
    train, held_out = sides(texts)
    assert len(train) + len(held_out) == len(texts)
    assert 15 < len(held_out) < 50
    later_train, later_held_out = sides(sentences(500, seed=1) + texts[::-1] + texts[:500])
    assert train <= later_train
    assert held_out <= later_held_out
    assert not later_train & later_held_out


def test_a_plan_is_kept_and_a_broken_one_made_again(bpe, monkeypatch, tmp_path):
    corpus = prepare(write_jsonl("in.jsonl", prose()), bpe)
    count = len(corpus.rows(64))
    [path] = tmp_path.glob("corpus/plans/*")
    path.write_bytes(b"")
    assert len(corpus.rows(64)) == count
    monkeypatch.setattr(plan, "_write", lambda *args: pytest.fail("planned again"))
    assert len(corpusmill.open("corpus").rows(64, seed=5)) == count


def test_a_corpus_that_cannot_be_written_to_still_has_rows(bpe, tmp_path):
    corpus = prepare(write_jsonl("in.jsonl", ["a b c"]), bpe)
    (tmp_path / "corpus" / "plans").write_text("in the way")
    assert len(corpus.rows(64)) == 1


def test_indexes_and_mistakes(bpe):
    corpus = corpus_of([[7, 8], [9]], bpe)
    assert corpus[-1].tolist() == corpus[np.int64(1)].tolist() == [9]
    assert not len(corpus.rows(4, split="validation", validation_fraction=0))
    for sequence in (corpus, corpus.rows(4)):
        with pytest.raises(IndexError):
            sequence[2]
    assert "concat, best-fit, none" in refusal(corpus.rows, 4, packing="tight")
    assert "no room for text" in refusal(corpus.rows, 2, "mlm")
    assert "nowhere does not exist" in refusal(corpusmill.open, "nowhere")
