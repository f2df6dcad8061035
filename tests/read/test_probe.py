"""The probe, which finds out before the job whether the records are examples."""

import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from support import prepare, refusal, sentences, settle, texts_of, write_jsonl

import corpusmill
from corpusmill._read import probe, reader, sources

EXAMPLES = [{"prompt": f"Question {i}", "completion": text} for i, text in enumerate(sentences(5))]


@pytest.fixture
def opened(monkeypatch):
    """The names of the inputs that get opened from here on."""
    names, real = [], sources._open_local
    monkeypatch.setattr(sources, "_open_local", lambda p: names.append(Path(p).name) or real(p))
    return names


@pytest.mark.parametrize("given", ["in", "in.zip", "in.tar.gz"])
def test_examples_in_a_later_file_decide_for_all_in_one_job(bpe, given):
    write_jsonl("in/a.jsonl", [])
    write_jsonl("in/b.jsonl", EXAMPLES[:2])
    write_jsonl("in/c.jsonl", [example | {"text": "Not this."} for example in EXAMPLES])
    Path("in/a.png").write_bytes(b"passed over")
    with zipfile.ZipFile("in.zip", "w") as zipped, tarfile.open("in.tar.gz", "w:gz") as tar:
        tar.add("in")
        for path in Path("in").iterdir():
            zipped.write(path)
    corpus = prepare(given, bpe)
    assert len(corpus) == 7
    assert prepare(given, bpe, examples=True).report["up_to_date"]


def test_a_large_archive_is_not_unpacked_twice(bpe, monkeypatch):
    monkeypatch.setattr("corpusmill._read.probe._LARGE_ARCHIVE", 0)
    with tarfile.open("in.tar.gz", "w:gz") as tar:
        for number, text in enumerate(texts := sentences(5)):
            tar.add(write_jsonl(f"{number}.jsonl", [text]))
    members, real = [], reader._detect_format
    monkeypatch.setattr(
        reader, "_detect_format", lambda s, f: members.append(f.member) or real(s, f)
    )
    assert texts_of(prepare("in.tar.gz", bpe)) == texts
    assert [members.count(f"{number}.jsonl") for number in range(5)] == [2, 1, 1, 1, 1]


@pytest.mark.parametrize("given", ["in.tar.gz", "memory://probed"])
def test_examples_beyond_the_probes_reach_are_refused_with_the_flag_to_add(bpe, given, monkeypatch):
    monkeypatch.setattr("corpusmill._read.probe._LARGE_ARCHIVE", 0)
    monkeypatch.setattr("corpusmill._read.probe._SMALL_FILE", 1)
    write_jsonl("in/a.jsonl", ["No example."])
    write_jsonl("in/b.jsonl", EXAMPLES[:2])
    with tarfile.open("in.tar.gz", "w:gz") as tar:
        tar.add("in")
    for path in Path("in").iterdir():
        fsspec.filesystem("memory").pipe(f"/probed/{path.name}", path.read_bytes())
    settle()
    said = refusal(prepare, given, bpe, on_error="skip")
    assert "b.jsonl: the records are examples" in said
    assert said.endswith("Add: --examples")
    found = prepare(given, bpe, examples=True, on_error="skip").fingerprint
    assert found == prepare("in", bpe, "told", examples=True, on_error="skip").fingerprint
    options = {"vocab_size": 300, "on_error": "skip", "quiet": True}
    assert refusal(corpusmill.train_tokenizer, given, "found", **options) == said
    options["examples"] = True
    corpusmill.train_tokenizer(given, "found", **options)
    corpusmill.train_tokenizer("in", "given", **options)
    assert Path("found/tokenizer.json").read_bytes() == Path("given/tokenizer.json").read_bytes()
    if given == "in.tar.gz":  # Files in memory have no stamps, so they are always read again.
        assert corpusmill.train_tokenizer(given, "found", **options)["up_to_date"]


def test_examples_that_join_a_finished_corpus_are_noticed(bpe):
    write_jsonl("in/a.jsonl", ["Plain text."])
    settle()
    prepare("in", bpe)
    write_jsonl("in/b.jsonl", EXAMPLES)
    assert "plain text belongs in a corpus of its own" in refusal(prepare, "in", bpe)
    assert prepare("in", bpe, on_error="skip").report["skipped"] == {"missing-field": 1}


def test_small_files_are_read_once_and_then_not_at_all(bpe, opened):
    texts = sentences(6)
    for i, text in enumerate(texts[:3]):
        write_jsonl(f"in/{i}.jsonl", [{"body": text}])
    for i, text in enumerate(texts[3:], start=3):
        Path(f"in/{i}.txt").write_text(text, encoding="utf-8")
    settle()
    corpus = prepare("in", bpe)
    assert texts_of(corpus) == texts
    assert corpus.report["notes"][0].endswith("the text is taken from the field body")
    assert prepare("in", bpe).report["up_to_date"]
    assert opened == sorted(path.name for path in Path("in").iterdir())


def test_without_a_temporary_folder_small_files_are_read_again(bpe, opened, monkeypatch):
    def fail(**options):
        raise FileNotFoundError("No usable temporary directory found")

    real = tempfile.TemporaryFile
    failures = iter([fail])
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **k: next(failures, real)(**k))
    write_jsonl("in.jsonl", ["One."])
    settle()
    assert texts_of(prepare("in.jsonl", bpe)) == ["One."]
    assert opened == ["in.jsonl", "in.jsonl"]


def test_an_iterator_that_starts_with_a_record_too_large_is_read_once(bpe):
    records = iter([{"text": "a " * 2_000_000}, {"text": "One."}, {"text": "Two."}])
    corpus = prepare(records, bpe, on_error="skip", max_record_size="1MB")
    assert texts_of(corpus) == ["One.", "Two."]


def test_a_tokenizer_is_trained_on_examples_and_then_up_to_date():
    write_jsonl("in.jsonl", EXAMPLES)
    settle()
    options = {"vocab_size": 300, "quiet": True}
    assert not corpusmill.train_tokenizer("in.jsonl", "tok", **options)["up_to_date"]
    assert corpusmill.train_tokenizer("in.jsonl", "tok", **options)["up_to_date"]
    assert corpusmill.train_tokenizer("in.jsonl", "tok", examples=True, **options)["up_to_date"]


def test_a_tokenizer_too_needs_files_with_the_same_fields_to_agree():
    write_jsonl("a.jsonl", [{"title": "A fine long title", "story": ""}])
    write_jsonl("b.jsonl", [{"title": "B", "story": "Once upon a time"}])
    said = refusal(corpusmill.train_tokenizer, "*.jsonl", "tok", vocab_size=300, quiet=True)
    assert said.startswith("b.jsonl: it is not obvious")


def test_threads_get_back_what_each_source_held():
    """A tokenizer's sample reads several sources side by side."""
    spool = probe._Spool()
    held = [sources.Contents([], [f"{number:04d}" * 5000], []) for number in range(8)]
    loads = [spool.add(contents) for contents in held]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda load: load().notes, loads * 500)) == [
            contents.notes for contents in held * 500
        ]
