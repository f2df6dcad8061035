"""`search`: the right records with their places, and no record embedded twice."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from forks import in_a_process
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from searching import publish_embedder, search_slowly, write_pairs
from support import cli, flip_a_byte, prepare, prose, refusal, sentences, wait_for, write_jsonl
from training import train

import corpusmill
from corpusmill._base.console import SilentConsole
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._search import command, records, vectors
from corpusmill._search.bm25 import STEM, Bm25
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tasks.embedder import Embedder, PassageVectors

TEXTS = list(dict.fromkeys(text[:40].strip() for text in sentences(60)))


@pytest.fixture(scope="module")
def published(run_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    return folder, publish_embedder(run_of("bert"), folder)


@pytest.fixture
def search(published):
    return lambda *arguments, **options: corpusmill.search(
        published[0], *arguments, **{"quiet": True} | options
    )


def vector_files():
    return sorted(Path(os.environ["CORPUSMILL_CACHE"]).glob("corpora/*/vectors/*.bin"))


@pytest.mark.medium
def test_it_gives_the_best_records_with_their_lines(published):
    folder, peer = published
    texts = list(dict.fromkeys(" ".join(text.split()[:3]) for text in TEXTS))
    write_jsonl("a.jsonl", texts)
    cosines = peer.similarity(peer.encode(["a class"]), peer.encode(texts)).double().numpy()
    shares = Bm25.of(["a class"], texts, STEM).shares(slice(1))
    assert 0 == shares.min() < shares.max() < 1
    # The manual's formula, for texts of one window each.
    peaks = [(x.max() - x.mean()) / x.std() for x in (shares, cosines)]
    scores = (cosines + 40 * cosines.std() * peaks[0] / peaks[1] * shares**2)[0]
    done = cli("search", folder, "a.jsonl", "a class", "--top", 3, "--json")
    results = json.loads(done.stdout)["results"]
    assert [x["score"] for x in results] == pytest.approx(np.sort(scores)[::-1][:3], abs=1e-5)
    for found in results:
        assert (found["file"], found["text"]) == ("a.jsonl", texts[found["line"] - 1])
        assert found["score"] == pytest.approx(scores[found["line"] - 1], abs=1e-5)
        assert found["cosine"] == pytest.approx(cosines[0, found["line"] - 1], abs=1e-5)


def test_a_rare_word_is_found_where_the_vectors_miss_it(search):
    write_jsonl("a.jsonl", [*TEXTS, f"{TEXTS[3]} Kızılırmak'ın {TEXTS[4]}"])
    results = search("a.jsonl", "KIZILIRMAK", top=99)["results"]
    assert results[0]["line"] == len(TEXTS) + 1
    assert results[0]["cosine"] < results[1]["cosine"]
    assert all(found["score"] == found["cosine"] for found in results[1:])


def test_eval_scores_the_ranking_that_search_gives(published, search):
    passages = list(dict.fromkeys(text[:600].strip() for text in prose()[:12]))
    pairs = [(" ".join(text.split()[-4::2]), text) for text in passages]
    pairs = list(dict(pairs).items())
    write_pairs("test.csv", pairs)
    write_jsonl("a.jsonl", [text for _, text in pairs])
    ranks = [
        [found["text"] for found in search("a.jsonl", query, top=99)["results"]].index(text) + 1
        for query, text in pairs
    ]
    [scored] = corpusmill.eval(published[0], test="test.csv", quiet=True)["models"][0]["test"]
    assert scored["hybrid_mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert scored["hybrid_mrr"] > scored["mrr"]


def test_a_second_query_an_edit_and_a_new_name_repeat_nothing(search, run_of, monkeypatch):
    write_jsonl("a.jsonl", [*TEXTS, TEXTS[0]])
    first = search("a.jsonl", "a class", top=99)
    assert (first["records"], first["embedded"]) == (len(TEXTS) + 1, len(TEXTS))
    second = search("a.jsonl", "a class", top=99)
    assert (second["embedded"], second["results"]) == (0, first["results"])
    write_jsonl("a.jsonl", ["quite new", *TEXTS[1:]])
    edited = search("a.jsonl", "quite new", top=99)
    assert (edited["embedded"], edited["results"][0]["line"]) == (1, 1)
    assert TEXTS[0] not in [found["text"] for found in edited["results"]]
    with monkeypatch.context() as patch:  # The record that is gone has left no trace in the scores.
        patch.setenv("CORPUSMILL_CACHE", os.path.abspath("other-cache"))
        fresh = search("a.jsonl", "a class", top=99)["results"]
    kept = search("a.jsonl", "a class", top=99)["results"]
    assert [x["score"] for x in kept] == pytest.approx([x["score"] for x in fresh], abs=1e-5)
    shutil.move("a.jsonl", "b.jsonl")
    assert search("b.jsonl", "a list")["embedded"] == 0
    assert corpusmill.search(run_of("gpt2"), "b.jsonl", "a", quiet=True)["embedded"] == len(TEXTS)


@pytest.mark.medium
def test_damaged_vectors_are_made_again_and_prune_deletes_them(search):
    write_jsonl("a.jsonl", TEXTS)
    first = search("a.jsonl", "a class")
    for path in vector_files():
        flip_a_byte(path, 2000)
    again = search("a.jsonl", "a class")
    assert (again["embedded"], again["results"]) == (len(TEXTS), first["results"])
    assert search("a.jsonl", "a class")["embedded"] == 0
    cli("cache", "prune", "--max-size", 0)
    assert vector_files() == []


@pytest.mark.medium
def test_a_kill_keeps_what_is_done(published, search, monkeypatch):
    file = write_jsonl("a.jsonl", list({text[:800] for text in prose()[:200]})).absolute()
    process = in_a_process(search_slowly, published[0], file, "a class")
    assert wait_for(vector_files, process.is_alive)
    process.kill()
    process.join()
    resumed = search(file, "a class")
    assert 0 < resumed["embedded"] < resumed["records"]
    monkeypatch.setenv("CORPUSMILL_CACHE", os.path.abspath("other-cache"))
    assert search(file, "a class")["results"] == resumed["results"]


def test_a_stopped_search_goes_on_in_the_same_batches(search, monkeypatch):
    """A vector's last bits depend on its batch."""
    monkeypatch.setattr(vectors, "_CPU_BYTES", 100)
    monkeypatch.setattr(vectors, "_SORTED_RECORDS", 20)
    write_jsonl("a.jsonl", TEXTS)
    passages, batches, stops_at = Embedder.passages, [], None

    def noted(embedder, texts):
        if len(batches) == stops_at:
            raise ZeroDivisionError
        batches.append(texts)
        return passages(embedder, texts)

    monkeypatch.setattr(Embedder, "passages", noted)
    unbroken = search("a.jsonl", "a class", top=99)["results"]
    expected, batches, stops_at = batches, [], 3
    monkeypatch.setenv("CORPUSMILL_CACHE", os.path.abspath("other-cache"))
    with pytest.raises(ZeroDivisionError):
        search("a.jsonl", "a class")
    stops_at = None
    assert search("a.jsonl", "a class", top=99)["results"] == unbroken
    assert batches == expected


def test_a_score_does_not_depend_on_the_file_that_holds_its_vector():
    def scores(some):
        found = PassageVectors(some, np.ones(len(some), int), np.zeros((len(some), 2), int))
        return found.cosines(rows[0]).tolist()

    rows = np.random.default_rng(0).standard_normal((999, 64), dtype=np.float32)
    assert [score for some in np.split(rows, 27) for score in scores(some)] == scores(rows)


def test_the_end_of_a_long_file_is_found_with_its_line(search):
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("\n\n" + "the name of a class\n" * 300 + "7 8 9 " * 8 + "\n")
    Path("notes/b.txt").write_text("7 is the name of a list")
    found = search("notes", "7 8 9 " * 4)["results"][0]
    assert found["file"] == "notes/a.txt"
    lines = Path("notes/a.txt").read_text().splitlines()
    assert "7 8 9" in found["passage"]
    assert found["line"] + found["passage"].count("\n") == len(lines) == 303


def test_a_sheet_of_questions_a_page_a_chat_and_a_corpus(search, bpe):
    rows = [("What is a class?", "It is a type."), ("Where is the list?", "In the file.")]
    write_pairs("faq.csv", rows, ("Question", "Answer"))
    assert {x["text"] for x in search("faq.csv", "a")["results"]} == set(map("\n".join, rows))
    found = search("faq.csv", rows[1][0], text_key="Question")["results"][0]
    assert (found["text"], found["unit"], found["line"]) == (rows[1][0], "line", 3)
    write_jsonl("faq.jsonl", [{"question": q, "answer": a} for q, a in rows] + [{"answer": "No."}])
    assert "No." in [x["text"] for x in search("faq.jsonl", "a")["results"]]
    Path("a.html").write_text(f"<html><body><p>{'A class has a name. ' * 20}</p></body></html>")
    assert search("a.html", "a")["results"][0]["text"].startswith("A class has a name.")
    turns = [{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Hello"}]
    write_jsonl("chat.jsonl", [{"messages": turns}])
    assert "Hi there" in search("chat.jsonl", "a")["results"][0]["text"]
    prepare(write_jsonl("a.jsonl", TEXTS + TEXTS[:1]), bpe)
    corpusmill.curate("corpus", "best", near_duplicates=True, quiet=True)
    for name in ("corpus", "best"):
        found = search(name, "a", top=99)["results"]
        assert (TEXTS[5], "a.jsonl", 6) in [(x["text"], x["file"], x["line"]) for x in found]


def test_a_folder_of_several_kinds_and_a_table_without_a_header(search):
    Path("all").mkdir()
    rows = [(f"How do I change the name of class {n}?", f"It is the {n}th, see.") for n in range(3)]
    write_pairs("all/a.csv", [(*row, "x7") for row in rows], ("question", "answer", "ticket_id"))
    write_pairs("all/b.csv", [("Kim o?", "Benim, aç.")], ("soru", "cevap"))
    Path("all/c.txt").write_text("A note.")
    expected = {*map("\n".join, rows), "Kim o?\nBenim, aç.", "A note."}
    assert {x["text"] for x in search("all", "a")["results"]} == expected
    write_pairs("bare.csv", rows, None)
    assert "--no-header" in refusal(search, "bare.csv", "a")
    found = search("bare.csv", "a", no_header=True)["results"]
    assert {x["text"] for x in found} == set(map("\n".join, rows))


def test_an_only_record_gives_its_best_passages(search):
    Path("book.txt").write_text("\n".join(TEXTS))
    first, again = (search("book.txt", "a class")["results"] for _ in range(2))
    assert first == again
    assert len({found["line"] for found in first}) > 2
    assert [x["score"] for x in first] == sorted((x["score"] for x in first), reverse=True)


def test_what_the_model_cannot_read_is_refused(wordpiece):
    corpus = prepare(write_jsonl("a.jsonl", prose()[:40]), wordpiece)
    train(corpus.path, "bert", steps=1)
    write_jsonl("thai.jsonl", ["ราคาเท่าไหร่ ครับ", "สวัสดี"])
    assert "cannot write thai.jsonl" in refusal(corpusmill.search, "run", "thai.jsonl", "a")
    assert "cannot write the query" in refusal(corpusmill.search, "run", "a.jsonl", "สวัสดี")


def test_the_corpus_that_prepare_made_of_the_same_file_stays_current(search, bpe):
    write_jsonl("a.jsonl", TEXTS)
    corpusmill.prepare("a.jsonl", bpe, quiet=True)
    search("a.jsonl", "a")
    assert corpusmill.explain("a.jsonl", bpe, quiet=True)["up_to_date"]


@settings(
    max_examples=15,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.text().map(lambda text: f"a{text}<|end|>"), min_size=1, max_size=5))
def test_each_text_comes_back_as_it_was(texts):
    write_jsonl("a.jsonl", texts)
    options = ShapeSettings(), ReadSettings(), JobSettings(), SilentConsole()
    found = records.open_records("a.jsonl", *options)
    assert list(map(found.text, range(len(texts)))) == texts


def test_a_records_escape_codes_stay_text(search, capsys):
    write_jsonl("a.jsonl", ["red \x1b[31m {line} text"])
    search("a.jsonl", "red", quiet=False)
    shown = capsys.readouterr().out
    assert "\x1b" not in shown
    assert "a.jsonl, line 1\n  red " in shown
    assert "{line} text" in shown


def test_parts_of_a_record_that_are_not_searched_are_counted(search, capsys):
    Path("a.html").write_text("<p>A class has a name.</p><p hidden>A list has none.</p>")
    search("a.html", "a", quiet=False)
    assert "1 part of records left out (hidden-text)" in capsys.readouterr().err


def test_mistakes_and_limits(search, monkeypatch):
    write_jsonl("a.jsonl", TEXTS)
    assert "query is empty" in refusal(search, "a.jsonl", " ")
    assert "nothing.csv" in refusal(search, "nothing.csv", "a")
    Path("bad.jsonl").write_text('{"text": "a class"}\n{"text": \n')
    assert "line 2" in refusal(search, "bad.jsonl", "a")
    assert search("bad.jsonl", "a", on_error="skip")["records"] == 1
    with open("huge.jsonl", "wb") as file:
        file.truncate(2 * records.MOST_TEXT)
    assert "vector database" in refusal(search, "huge.jsonl", "a")
    monkeypatch.setattr(command, "_MOST_RECORDS", 5)
    assert "the limit is 5" in refusal(search, "a.jsonl", "a")
