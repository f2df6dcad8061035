"""Words are found in ids however they were cut, and near-copies are found among documents."""

import json
import random
import shutil
from itertools import combinations

import numpy as np
import pytest
from curating import CHINESE, TURKISH, corpus_of, curate, dropped, paragraphs, reasons
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import jaccard, near_copy, planted_pairs, units_of
from support import ROOT, reference, write_jsonl

import corpusmill
from corpusmill._curate import clusters, copies
from corpusmill._curate.measures.words import AtomTable, Passage, hashes_of, mixed
from corpusmill._tokenize.tokenizer import load_tokenizer
from corpusmill._view.curation import CurationView
from corpusmill._view.server import Query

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


def related_texts(seed, count=12):
    """Overlapping windows, versions of a page, pages of a template and plain copies, shuffled."""
    rng, words = random.Random(seed), units_of(" ".join(paragraphs(30, seed=seed)))
    step, own = rng.randint(2, 20), rng.randint(2, 60)
    windows = [words[at : at + 100] for at in range(0, 2 * count * step, step)]
    versions = [words[-100:]]
    while len(versions) < count:
        versions.append(near_copy(versions[-1], rng.uniform(0.7, 0.9), rng))
    pages = [words[-200:-100] + rng.choices(words, k=own) for _ in range(count)]
    texts = [*windows, *versions, *pages, *rng.sample(windows, 3)]
    rng.shuffle(texts)
    return texts


def assert_dropped_for_kept_ones(texts, similarity):
    """The margin is four standard errors of an estimate from 126 hashes."""
    gone = dropped()
    copies = {n: entry["kept"] for n, entry in gone.items() if entry["reason"] == "near-duplicate"}
    assert copies
    for number, kept in copies.items():
        assert kept not in gone
        assert jaccard(texts[number], texts[kept]) > similarity - 0.17
    left = [text for number, text in enumerate(texts) if number not in gone]
    assert max(jaccard(*pair) for pair in combinations(left, 2)) < min(similarity + 0.17, 1)


@settings(max_examples=12, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([0.6, 0.7, 0.9]), st.booleans(), st.booleans())
def test_a_document_is_dropped_only_for_a_kept_one_that_it_resembles(
    bpe, seed, similarity, is_filtered, is_ranked
):
    texts = related_texts(seed)
    corpus_of(list(map(" ".join, texts)), bpe)
    options = {"where": lambda document: document.index % 5 != 0} if is_filtered else {}
    if is_ranked:
        options |= {"like": write_jsonl("good.jsonl", paragraphs(20, seed=1)), "keep": "100%"}
    curate(near_duplicates=True, similarity=similarity, **options)
    assert_dropped_for_kept_ones(texts, similarity)


def test_a_chain_keeps_its_text_whatever_the_chunks_and_blocks(bpe, monkeypatch):
    words = units_of(" ".join(paragraphs(15)))
    texts = [words[at : at + 120] for at in range(0, 1200, 6)]
    texts += texts[::7]  # These come long after their equals.
    monkeypatch.setattr(copies, "_BATCH", 8)
    monkeypatch.setattr(copies, "_BLOCK", 32)
    corpus_of(list(map(" ".join, texts)), bpe)
    curate(near_duplicates=True)
    assert_dropped_for_kept_ones(texts, 0.7)
    assert set(range(200, len(texts))) <= dropped().keys()
    corpusmill.prepare("corpus.jsonl", bpe, "small", chunk_size="4kB", workers=1, quiet=True)
    curate("small", "other", near_duplicates=True)
    assert dropped("other") == dropped()


def test_what_a_large_cluster_forgets_drops_nothing_wrongly(bpe, monkeypatch):
    words = units_of(" ".join(paragraphs(15)))
    texts = [words[at : at + 120] for at in range(0, 1200, 6)] * 2
    for name, value in {"_BATCH": 8, "_REMEMBERED_BYTES": 126 * 9, "_SLOT_BITS": 6}.items():
        monkeypatch.setattr(copies, name, value)
    corpus_of(list(map(" ".join, texts)), bpe)
    assert 200 < len(texts) - curate(near_duplicates=True)["documents"] < 350
    for number, entry in dropped().items():
        assert entry["kept"] not in dropped()
        assert jaccard(texts[number], texts[entry["kept"]]) > 0.53


def test_the_viewers_clusters_are_those_of_the_command(bpe):
    records = [{"text": " ".join(text), "n": n % 4} for n, text in enumerate(related_texts(1))]
    corpus_of(records, bpe, keep_field="n")
    like = write_jsonl("good.jsonl", paragraphs(20, seed=1))
    result = curate(near_duplicates=True, where="n>0", like=like, keep="15%")
    expected = {}
    for entry in dropped().values():
        if "kept" in entry:
            expected.setdefault(entry["kept_line"], []).append(entry["line"])

    def line_of(excerpt):
        return int(excerpt["source"].rpartition(" ")[2])

    view, shown = CurationView(corpusmill.open("kept")._documents), {}
    assert view.kept(Query())["documents"] == result["documents"]
    count = view.cluster(Query())["clusters"]
    for rank in range(1, count + 1):
        found = view.cluster(Query(cluster=str(rank)))
        if found["first"]["is_kept"]:
            pages = (Query(cluster=str(rank), copy=str(n)) for n in range(0, found["size"] - 1, 5))
            copies = [copy for page in pages for copy in view.cluster(page)["copies"]]
            shown[line_of(found["first"])] = list(map(line_of, copies))
    assert shown == expected
    assert 0 < len(shown) < count  # --keep drops some together with their copies.


def test_a_stored_selection_says_why_it_is_judged_again():
    shutil.copytree(ROOT / "tests" / "fixtures" / "20a5978", ".", dirs_exist_ok=True)
    view = CurationView(corpusmill.open("selection")._documents)
    assert "An earlier release made this selection" in view.curation(Query())["notes"][-1]
    options = {"out": "selection", "near_duplicates": True, "threshold": "min-words=9"}
    (note,) = (note for note in curate(**options)["notes"] if "judged again" in note)
    assert "--near-duplicates now drops a document only for a kept one" in note
    assert not any("judged again" in note for note in curate(**options)["notes"])
