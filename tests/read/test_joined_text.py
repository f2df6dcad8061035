"""A long text file's paragraphs or lines are joined, and its own content decides where."""

import gzip
import json
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import prepare, refusal, sentences, texts_of

import corpusmill

TEXTS = sentences(10000)


@pytest.mark.parametrize(("between", "unit"), [("\n", "line"), ("\n\n", "paragraph")])
def test_a_long_file_gives_documents_of_a_useful_length(read, between, unit):
    documents = read("in.txt", between.join(TEXTS), engine="auto")
    assert between.join(documents) == between.join(TEXTS)
    sizes = [len(document.encode()) for document in documents[:-1]]
    assert min(sizes) > 3_900
    assert 10_000 < sum(sizes) / len(sizes) < 14_000
    assert f"its {unit}s are joined" in read.report["notes"][0]
    assert read("in.txt", document_per=unit, engine="auto") == TEXTS
    assert read("in.txt", template="{text}", engine="auto") == TEXTS
    assert read("in.txt", engine="auto") == documents


def test_a_paragraph_of_several_lines_stays_whole(read):
    book = "\n\n".join("\n".join(TEXTS[i : i + 20]) for i in range(0, len(TEXTS), 20))
    assert "\n\n".join(read("in.txt", book, engine="auto")) == book


def test_an_edit_changes_only_the_documents_near_it(read):
    before = read("in.txt", "\n".join(TEXTS), engine="auto")
    after = read("in.txt", "\n".join([*TEXTS[:99], *["New."] * 500, *TEXTS[99:]]), engine="auto")
    assert len(before) < 200
    assert 1 <= len(set(before) - set(after)) <= 4


def test_line_ends_compression_and_chunks_have_no_say(read):
    text = "\n".join(TEXTS * 2)
    documents = read("in.txt", text, engine="auto")
    assert len(documents) < 400
    assert read("dos.txt", text.replace("\n", "\r\n") + "\r\n\x1a", engine="auto") == documents
    assert read("in.txt.gz", gzip.compress(text.encode("utf-16"), 1), engine="auto") == documents
    assert read("in.txt", chunk_size="100kB", engine="auto") == documents


@given(st.integers(0, 1000), st.integers(1, 200_000))
def test_the_reads_have_no_say(seed, seen):
    from corpusmill._read.joining import document_ranges

    rng = random.Random(seed)
    lengths = rng.choices([0, 1, 80, 3000, 20_000, 90_000], [9, 9, 50, 5, 2, 1], k=150)
    text = b"".join(rng.randbytes(length // 2).hex().encode() + b"\n" for length in lengths)
    whole, early = list(document_ranges(text, True)), list(document_ranges(text[:seen], False))
    assert early == whole[: len(early)]
    assert b"".join(text[start:stop] for start, stop in whole) == text


def test_lines_that_repeat_give_documents_of_a_bounded_length(read):
    documents = read("in.txt", "The same line again.\n" * 60_000, engine="auto")
    assert sum(document.count("again") for document in documents) == 60_000
    assert 3_900 < max(map(len, documents)) < 50_000


@pytest.mark.parametrize(
    ("line", "reason"),
    [(b"caf\xe9", "invalid-encoding"), (b"long " * 400_000, "too-large")],
    ids=len,
)
def test_a_bad_line_has_its_number_and_takes_no_other_with_it(read, line, reason):
    content = b"\n".join([*map(str.encode, TEXTS[:9500]), line, *map(str.encode, TEXTS[9500:])])
    options = {"engine": "auto", "max_record_size": "200kB"}
    assert refusal(read, "in.txt", content, **options).startswith("in.txt, line 9501: ")
    documents = read("in.txt", on_error="skip", **options)
    assert len(documents) < 200
    assert "\n".join(documents) == "\n".join(TEXTS)
    assert read.report["skipped"] == {reason: 1}


def test_a_corpus_whose_lines_are_documents_stays_so(bpe, forbid_tokenizing):
    Path("in.txt").write_text("\n".join(TEXTS))
    first = prepare("in.txt", bpe, document_per="line")
    # This is how such a file was recorded when no option was needed for it.
    manifest = Path("corpus/manifest.json")
    note = '"notes":["each line is a document (see --document-per and --separator)"],"revision":1'
    stored = manifest.read_text().replace('"document_per":"line",', "")
    manifest.write_text(stored.replace('"revision":2', note).replace('"made_by":2,', ""))
    with Path("in.txt").open("a") as file:
        file.write("\nOne more.")
    assert texts_of(prepare("in.txt", bpe)) == [*TEXTS, "One more."]
    assert len(prepare("in.txt", bpe, "new")) < 200
    Path("in.txt").write_text("\n".join(TEXTS))
    forbid_tokenizing()
    assert prepare("in.txt", bpe).fingerprint == first.fingerprint


def test_a_call_that_was_killed_with_lines_for_documents_goes_on_so(bpe):
    Path("in.txt").write_text("\n".join(TEXTS))
    prepare("in.txt", bpe, document_per="line")
    groups = json.loads(Path("corpus/manifest.json").read_text())["stretches"]
    groups[0]["inputs"][0]["notes"] = [
        "each line is a document (see --document-per and --separator)"
    ]
    Path("corpus/progress.json").write_text(json.dumps({"settings": "", "stretches": groups}))
    Path("corpus/manifest.json").unlink()
    corpus = prepare("in.txt", bpe)
    assert (len(corpus), corpus.report["documents_tokenized"]) == (len(TEXTS), 0)


def test_a_tokenizer_learns_the_line_break_that_the_documents_have():
    Path("in.txt").write_text("\n".join(TEXTS))
    corpusmill.train_tokenizer("in.txt", "t", kind="unigram", vocab_size=99, sample_size="50kB")
    assert prepare("in.txt", "t").report["unknown_share"] == 0
