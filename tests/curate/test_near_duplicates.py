"""Words are found in ids however they were cut, and near-copies are found among documents."""

import json
import random

import numpy as np
import pytest
from curating import CHINESE, TURKISH, corpus_of, curate, dropped, paragraphs, reasons
from hypothesis import given
from hypothesis import strategies as st
from planted import planted_pairs, units_of
from support import reference

from corpusmill._curate import clusters
from corpusmill._curate.measures.words import AtomTable, Passage, hashes_of, mixed
from corpusmill._tokenize.tokenizer import load_tokenizer

KINDS = ["bpe", "wordpiece", "unigram"]


@pytest.fixture(scope="module")
def table(bpe):
    return AtomTable(load_tokenizer(str(bpe)))


@given(st.lists(st.text("the clasğİıŞ7 \n.,’—中文🙂", min_size=1), min_size=1, max_size=4))
def test_words_are_those_of_the_text_even_where_tokens_split_characters(bpe, table, texts):
    ids = [reference(bpe).encode(text).ids for text in texts]
    words = Passage(table, np.concatenate(ids), np.cumsum([0, *map(len, ids)])).words
    expected = [units_of(text) for text in texts]
    assert words.counts.tolist() == list(map(len, expected))
    if flat := [word for units in expected for word in units]:
        assert words.ngrams(1).tolist() == mixed(hashes_of(flat)).tolist()


def test_case_and_accents_do_not_count_but_the_order_of_letters_does():
    assert len(set(hashes_of(["IŞIK", "ışık", "isik", "is\u0327\u00adik"]).tolist())) == 1
    assert len(set(hashes_of(["listen", "silent", "enlist"]).tolist())) == 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("similarity", "least", "most"), [(0.8, 98, 100), (0.5, 0, 1)])
def test_planted_pairs(request, kind, similarity, least, most):
    texts = planted_pairs(paragraphs(100), similarity, random.Random(0), length=110)
    corpus_of(texts, request.getfixturevalue(kind))
    curate(near_duplicates=True)
    assert least <= len(dropped()) <= most
    assert all(entry["kept"] == number - 1 for number, entry in dropped().items())


def test_a_script_without_spaces(bpe):
    rng = random.Random(0)
    texts = ["".join(rng.choices(units_of(CHINESE), k=200)) for _ in range(20)]
    near, far = (planted_pairs(texts[n::2], s, rng, "", 200) for n, s in ((0, 0.85), (1, 0.45)))
    corpus_of(near + far, bpe)
    curate(near_duplicates=True)
    assert list(dropped()) == list(range(1, 20, 2))


def test_a_copy_in_capitals_names_the_one_that_is_kept(bpe):
    corpus_of(["", TURKISH, "Other.", TURKISH.replace("i", "İ").upper().replace(",", "")], bpe)
    assert curate(near_duplicates=True)["dropped"] == {"near-duplicate": 1}
    entry = dropped()[2]
    assert (entry["line"], entry["kept"], entry["kept_line"]) == (4, 0, 2)
    assert entry["file"] == entry["kept_file"]
    assert entry["file"].endswith("corpus.jsonl")


def test_texts_with_few_words_or_none_are_like_only_their_copies(bpe):
    texts = ["!!!", "???", "a b", "b a", *(f"word{n}" for n in range(2000)), "!!!", "A, B."]
    corpus_of(texts, bpe)
    curate(near_duplicates=True)
    assert {n: entry["kept"] for n, entry in dropped().items()} == {2004: 0, 2005: 2}


def test_a_long_document_is_judged_by_all_of_it(bpe):
    start, end, other = (" ".join(paragraphs(count, seed=count)) for count in (300, 500, 501))
    corpus = corpus_of([start + end, start + other, "Preface. " + start + end], bpe)
    assert len(corpus[0]) > 2 << 16
    curate(near_duplicates=True)
    assert list(dropped()) == [2]


def test_a_cluster_keeps_a_document_that_nothing_else_drops(bpe):
    (text,) = paragraphs(1)
    corpus_of([{"text": text, "ok": n > 0} for n in range(3)], bpe, keep_field="ok")
    curate(near_duplicates=True, where="ok=true")
    assert reasons() == {0: "where", 2: "near-duplicate"}
    assert dropped()[2]["kept"] == 1


def test_clusters_do_not_depend_on_how_many_pairs_fit_in_memory(bpe, monkeypatch):
    rng, originals = random.Random(0), paragraphs(8)
    owners = [rng.randrange(8) for _ in range(400)]
    texts = [f"{originals[owner]} {number}" for number, owner in enumerate(owners)]
    monkeypatch.setattr(clusters, "_SLICE", 37)
    monkeypatch.setattr(clusters, "_PAIRS_AT_ONCE", 50)
    corpus_of(texts, bpe, chunk_size="20kB")
    curate(near_duplicates=True)
    expected = {n: owners.index(owner) for n, owner in enumerate(owners) if owners.index(owner) < n}
    assert {n: entry["kept"] for n, entry in dropped().items()} == expected


def test_similarity_sets_how_near_a_copy_must_be(bpe):
    corpus_of(planted_pairs(paragraphs(20), 0.8, random.Random(0), length=110), bpe)
    assert curate(near_duplicates=True)["documents"] == 20
    assert curate(near_duplicates=True, similarity=0.97)["documents"] == 40
    assert json.dumps(dropped()) == "{}"
