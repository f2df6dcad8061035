"""Examples stay whole or are cut as asked, and every token is accounted for."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marked import row_texts
from support import prepare, refusal, sentences, write_jsonl

import corpusmill
from corpusmill._rows import filters, planning

BOS, EOS = 0, 2
DIGITS = "0123456789"


def texts(corpus, seq_len, **options):
    rows = corpus.rows(seq_len, **{"packing": "best-fit"} | options)
    return [text for row in rows for text in row_texts(corpus, row)]


@pytest.fixture
def patent(bpe):
    """This corpus has one document, with a token for each character."""
    record = {"title": "QZ", "text": DIGITS, "claims": "XQXQ"}
    template = "{title}<|sep|>{text}<|sep|>{claims}"
    corpus = prepare([record], bpe, template=template, train_on="claims", add_token="<|sep|>")
    assert len(corpus[0]) == 18
    return corpus


@pytest.mark.parametrize(
    ("seq_len", "options", "expected"),
    [
        (20, {}, "<s>QZ<|sep|>0123456789<|sep|>«XQXQ</s>»"),
        (14, {}, "<s>QZ<|sep|>6789<|sep|>«XQXQ</s>»"),
        (14, {"cut_side": "end"}, "<s>QZ<|sep|>0123<|sep|>«XQXQ</s>»"),
        (10, {}, "<s>Z<|sep|>9<|sep|>«XQXQ</s>»"),
        (8, {}, "<s>Z<|sep|>9<|sep|>«XQX»"),
        (10, {"cut_field": "text"}, "<s>QZ<|sep|><|sep|>«XQXQ</s>»"),
        (18, {"cut_field": "claims", "cut_side": "end"}, "<s>QZ<|sep|>0123456789<|sep|>«XQ</s>»"),
    ],
)
def test_cutting(patent, seq_len, options, expected):
    assert texts(patent, seq_len, **options) == [expected]


def test_what_cannot_be_cut(patent):
    assert "1 too-long. Raise --seq-len" in refusal(texts, patent, 14, too_long="drop")
    assert "1 too-long" in refusal(texts, patent, 9, cut_field="text")
    assert "Did you mean title?" in refusal(texts, patent, 14, cut_field="titel")
    assert "nothing is cut" in refusal(texts, patent, 14, packing="concat", too_long="cut")
    assert "Use the objective causal" in refusal(patent.rows, 14, "fim")


def test_a_row_of_prompt_alone_is_left_out(patent):
    assert texts(patent, 7, packing="concat") == ["<|sep|>«XQXQ</s>»"]
    assert patent.rows(7, packing="concat").account["left_out"] == {
        "row-without-target": {"items": 2, "tokens": 13}
    }


def test_a_long_dialogue_loses_its_last_turns_not_its_questions(bpe):
    messages = [
        {"role": role, "content": text} for role, text in [("user", "012"), ("assistant", "XQ")] * 9
    ]
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    corpus = prepare([{"messages": messages}], bpe, chat_template=template)
    assert texts(corpus, 49) == ["012</s>«XQ</s>»" * 7]


def test_a_template_with_no_prompt_is_split_like_any_text(bpe):
    corpus = prepare([{"a": DIGITS, "b": "XQ"}], bpe, template="{a}{b}")
    assert texts(corpus, 8) == ["<s>«0123456»", "7«89XQ</s>»"]
    assert texts(corpus, 8, cut_field="a") == ["<s>«6789XQ</s>»"]


@pytest.mark.medium
@settings(max_examples=200)
@given(
    sizes=st.lists(st.tuples(*[st.integers(0, 14)] * 3), min_size=1, max_size=9),
    template=st.sampled_from(["{0}:{1}:{2}", "<s>{0}{1}{2}</s>", "{1}{0}<s>{2}"]),
    seq_len=st.integers(3, 30),
    objective=st.sampled_from(["causal", "causal", "mlm"]),
    packing=st.sampled_from(["concat", "best-fit", "none"]),
    too_long=st.sampled_from(["auto", "drop", "split"]),
    group=st.sampled_from([1, 3, 4096]),
    gap=st.sampled_from([0, 0, 2]),
)
def test_the_account_is_that_of_the_rows(
    bpe, monkeypatch, tmp_path, sizes, template, seq_len, objective, packing, too_long, group, gap
):
    monkeypatch.setattr(planning, "GROUP", group)
    for stale in tmp_path.glob("corpus/plans/*"):
        stale.unlink()
    records = [["0" * a, "1" * b, "2" * c] for a, b, c in [*sizes, (0, 1, 0)]]
    corpus = prepare(records, bpe, template=template, train_on="1", engine="reference")
    try:
        rows = corpus.rows(
            seq_len, objective, packing, too_long=too_long, gap=gap, mask_probability=1
        )
    except corpusmill.CorpusmillError as error:
        assert seq_len < 6, error  # noqa: PT017
        return
    account, all_rows = rows.account, list(rows)
    left_out = sum(count["tokens"] for count in account["left_out"].values())
    assert account["in_rows"] + account["cut"]["tokens"] + left_out == corpus.tokens
    assert account["padding"] == sum((row["attention_mask"] == 0).sum() for row in all_rows)
    targets = [row["labels"][row["labels"] != -100].tolist() for row in all_rows]
    assert account["targets"] == sum(map(len, targets))
    if corpus.report["trained_tokens"] < corpus.tokens:
        assert all(targets)
    one = int(prepare([{"text": "1"}], bpe, "one", engine="reference")[0][0])
    assert {id for row in targets for id in row} <= {one, EOS}
    starts = sum(
        ((row["position_ids"] == 0) & (row["attention_mask"] == 1)).sum() for row in all_rows
    )
    assert account["pieces"] == starts
    if packing != "concat" and too_long == "drop":
        assert starts == len(corpus) - sum(count["items"] for count in account["left_out"].values())


def unscrambled(piece, markers):
    """Undo fill-in-the-middle. Return the piece's ids, and "psm", "spm" or None."""
    if markers[0] not in piece:
        return piece, None
    first, second, third = map(piece.index, markers)
    assert (piece[:first], piece[-1]) == ([BOS], EOS)
    prefix, suffix, middle = (
        piece[first + 1 : second],
        piece[second + 1 : third],
        piece[third + 1 : -1],
    )
    return [*prefix, *middle, *suffix], "spm" if second == first + 1 else "psm"


@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=12),
    seq_len=st.integers(6, 30),
    packing=st.sampled_from(["concat", "best-fit", "none"]),
    rate=st.sampled_from([0, 0.5, 1]),
)
def test_fill_in_the_middle_loses_nothing(bpe, lengths, seq_len, packing, rate):
    ends = (np.cumsum(lengths) + 10).tolist()
    documents = [list(range(end - n, end)) for end, n in zip(ends, lengths, strict=True)]
    corpus = prepare([{"ids": ids} for ids in documents], bpe, ids_key="ids", engine="reference")
    rows = corpus.rows(seq_len, "fim", packing, fim_rate=rate)
    assert rows.vocab_size == 603
    found = []
    for row in rows:
        size = row["attention_mask"].sum()
        assert (row["labels"] == np.where(row["position_ids"] > 0, row["input_ids"], -100)).all()
        for piece in np.split(
            row["input_ids"][:size], np.flatnonzero(row["position_ids"][:size] == 0)[1:]
        ):
            ids, order = unscrambled(piece.tolist(), [600, 601, 602])
            assert rate == 0.5 or bool(order) == rate
            ids = [id for id in ids if id not in (BOS, EOS)]
            assert (
                any(ids == d[d.index(ids[0]) :][: len(ids)] for d in documents if ids[0] in d)
                if ids
                else True
            )
            found += ids
    assert sorted(found) == list(range(10, ends[-1]))
    assert rows.account["targets"] == sum((row["labels"] != -100).sum() for row in rows)


def test_fill_in_the_middle_comes_in_both_orders_with_new_cuts_each_epoch(bpe):
    markers = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
    corpus = prepare(write_jsonl("in.jsonl", sentences(400)), bpe, add_token=markers[::-1])
    rows = corpus.rows(200, "fim", "none", fim_rate=0.75, fim_spm_rate=0.25)
    pieces = [row["input_ids"][row["attention_mask"] == 1].tolist() for row in rows]
    orders = Counter(unscrambled(piece, [602, 601, 600])[1] for piece in pieces)
    assert rows.vocab_size == corpus.vocab_size
    assert (70 < orders[None] < 130, 50 < orders["spm"] < 120, orders["psm"] > 170) == (True,) * 3
    first, second = (
        {row["input_ids"].tobytes() for row in rows.shuffled(start=at)} for at in (0, 400)
    )
    assert len(first & second) < orders[None] + 20


@pytest.mark.parametrize("at_once", [7, 1 << 22])
def test_copies_and_short_documents_are_left_out(bpe, forbid_tokenizing, monkeypatch, at_once):
    monkeypatch.setattr(filters, "_DIGESTS_PER_PASS", at_once)
    distinct = sentences(40)
    corpus = prepare(
        write_jsonl("in.jsonl", [*distinct, "a", *distinct[::-3], "a"]), bpe, chunk_size="1kB"
    )
    clean = prepare(write_jsonl("clean.jsonl", distinct), bpe, "clean").rows(64)
    forbid_tokenizing()
    rows = corpus.rows(64, dedupe=True, min_tokens=2)
    assert [row["input_ids"].tolist() for row in rows] == [
        row["input_ids"].tolist() for row in clean
    ]
    assert {why: n["items"] for why, n in rows.account["left_out"].items()} == {
        "duplicate": 15,
        "too-short": 1,
    }


def test_a_mixture_has_its_weights_in_tokens_and_no_state(bpe):
    full = prepare([{"ids": [10, 11 + i] * 15} for i in range(50)], bpe, "full", ids_key="ids")
    sparse = prepare([{"ids": [9, 11 + i]} for i in range(30)], bpe, "sparse", ids_key="ids")
    third = prepare([{"ids": [8] * 14}], bpe, "third", ids_key="ids")
    parts = [corpus.rows(32, packing="none") for corpus in (full, sparse, third)]
    mixture = corpusmill.mix(dict(zip(parts, (6, 3, 1), strict=True)))
    rows = list(mixture.shuffled(2000))
    for window, slack in ((rows, 0.002), (rows[700:800], 0.04)):
        tokens = Counter()
        for row in window:
            tokens[int(row["input_ids"][1])] += row["attention_mask"].sum()
        assert [tokens[id] / tokens.total() for id in (10, 9, 8)] == pytest.approx(
            [0.6, 0.3, 0.1], abs=slack
        )
    from_full = [row["input_ids"].tolist() for row in rows if row["input_ids"][1] == 10]
    assert from_full == [row["input_ids"].tolist() for row in parts[0].shuffled(len(from_full))]
    later = corpusmill.mix(dict(zip(parts, (0.6, 0.3, 0.1), strict=True))).shuffled(9, start=1234)
    assert [row["input_ids"].tolist() for row in later] == [
        row["input_ids"].tolist() for row in rows[1234:1243]
    ]


def test_corpora_of_different_tokenizers_do_not_mix(bpe):
    one, other = (prepare([{"text": "a"}], bpe, name, add_token=name) for name in ("one", "other"))
    assert "different tokenizers" in refusal(corpusmill.mix, {one.rows(8): 1, other.rows(8): 1})
    assert "same length" in refusal(corpusmill.mix, {one.rows(8): 1, one.rows(9): 1})
