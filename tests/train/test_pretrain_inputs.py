"""What `pretrain` keeps out of its training, and what it does once its input has been edited."""

import json
import os
import shlex
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from curating import TURKISH, dropped, paragraphs
from support import files_in, refusal, refused_command, settle, texts_of, write_jsonl
from training import options_for

import corpusmill
from corpusmill._read import records
from corpusmill._read.formats import FORMATS
from corpusmill._read.raw import web

TEXTS = paragraphs(60, 30)
LONG = paragraphs(20)
QUICK = {"precision": "fp32", "kernels": "reference", "workers": 1}


@pytest.fixture
def pretrain(bpe):
    def call(inputs="text", out="run", **options):
        usual = options_for("gpt2", steps=2, size="1x64", tokenizer=bpe) | QUICK
        return corpusmill.pretrain(inputs, "gpt2", out, **usual | options)

    write_jsonl("text/a.jsonl", TEXTS)
    settle()
    return call


def trained_texts():
    return texts_of(corpusmill.open("run/selection"))


def card():
    return Path("run/model/README.md").read_text()


def test_what_is_scored_is_not_trained_on_even_if_it_lies_in_the_input(pretrain):
    write_jsonl("text/test.jsonl", [TEXTS[0], "Only here."])
    sentence = TEXTS[1].partition(".")[0]
    Path("text/pairs.csv").write_text(f"good,bad\n{sentence}.,Not so at all.\n")
    result = pretrain(text="text/test.jsonl", pairs="text/pairs.csv")
    assert trained_texts() == TEXTS[2:]
    assert len(corpusmill.open("run/corpus")) == len(TEXTS)
    assert result["text"][0]["caveats"] == result["pairs"][0]["caveats"] == []

    shutil.rmtree("run/corpus")
    shutil.rmtree("run/selection")
    assert pretrain(steps=3)["step"] == 3
    assert trained_texts() == TEXTS[2:]


def test_a_run_cannot_be_scored_on_all_its_text_or_on_a_file_that_cannot_be_read(pretrain):
    assert "nothing is left to train on" in refusal(pretrain, text="text/a.jsonl")
    write_jsonl("test.jsonl", [{"one": TEXTS[0], "other": TEXTS[1]}])
    assert "which field holds the text" in refusal(pretrain, text="test.jsonl")
    shutil.copy("text/a.jsonl", "copy.jsonl")
    assert "Every document overlaps copy.jsonl" in refusal(pretrain, text="copy.jsonl")
    assert not Path("run/checkpoints").exists()


def test_a_sheet_is_excluded_and_scored_by_the_runs_template(pretrain):
    rows = [f"{n}+{n},{2 * n},{text[:40]}\n" for n, text in enumerate(TEXTS)]
    Path("sums.csv").write_text("sum,result,text\n" + "".join(rows))
    Path("test.csv").write_text("sum,result,text\n7+7,14,Some other words here.\n")
    options = {"template": "Sum: {sum} Result: {result}", "train_on": "result"}
    [found] = pretrain("sums.csv", text="test.csv", **options)["text"]
    assert {n: entry["test_line"] for n, entry in dropped("run/selection").items()} == {7: 2}
    [asked] = corpusmill.eval("run", text="test.csv", quiet=True, **options)["models"][0]["text"]
    assert found == asked


def test_chance_phrases_and_a_system_prompt_exclude_nothing(pretrain):
    words = " ".join(TEXTS).split()
    formula = " ".join(TEXTS[3].split()[:10])
    long = f"{TURKISH} {formula} {TURKISH} {TEXTS[5]} {TEXTS[6]}"
    write_jsonl("text/a.jsonl", [*TEXTS, " ".join(words[:300])])
    pretrain(text=write_jsonl("test.jsonl", [long]))
    assert set(dropped("run/selection")) == {5, 6, 60}

    def chat(text):
        turns = {"system": TURKISH, "user": text[:50], "assistant": text[50:90]}
        return {"messages": [{"role": role, "content": said} for role, said in turns.items()]}

    write_jsonl("chats.jsonl", map(chat, TEXTS))
    test = write_jsonl("test.jsonl", [chat(TEXTS[9])])
    pretrain("chats.jsonl", "bot", chat_template="plain", text=test)
    assert set(dropped("bot/selection")) == {9}


def test_a_sentence_of_a_text_file_excludes_a_document_that_has_most_of_it(pretrain):
    whole, part = TEXTS[2].split(". ")[0], " ".join(TEXTS[4].split()[:9])
    Path("test.txt").write_text(f"{whole}.\n{part} {TURKISH[:200]}.\n")
    pretrain(text="test.txt")
    assert set(dropped("run/selection")) == {2}


def test_a_test_file_that_is_named_later_gets_a_caveat_if_it_was_trained_on(pretrain):
    pretrain(validation_fraction=0, callback=lambda line: False)
    write_jsonl("text/seen.jsonl", TEXTS[:3])
    write_jsonl("new.jsonl", [TURKISH])
    write_jsonl("labelled.jsonl", [{"text": TEXTS[0], "label": 1}])
    result = pretrain(text=["text/seen.jsonl", "new.jsonl"], exclude="labelled.jsonl")
    [caveat], none = (found["caveats"] for found in result["text"])
    assert "in 3 documents that the model has trained on" in caveat
    assert none == []
    assert caveat in card()


def test_language_drops_the_others_with_no_other_flag(pretrain):
    write_jsonl("text/b.jsonl", [TURKISH])
    pretrain(language="en")
    assert trained_texts() == TEXTS


def same_size():
    Path("text/a.jsonl").write_text(Path("text/a.jsonl").read_text().replace("the", "teh", 1))


EDITS = {
    "a.jsonl has changed": same_size,
    "c.jsonl has been added": lambda: write_jsonl("text/c.jsonl", ["More."]),
    "b.jsonl has been removed": Path("text/b.jsonl").unlink,
}


@pytest.mark.parametrize("is_finished", [True, False])
def test_an_edited_input_is_refused_and_the_run_can_go_on_without_it(pretrain, is_finished):
    write_jsonl("text/b.jsonl", [TURKISH])
    pretrain(callback=lambda line: is_finished)
    shutil.copytree("text", "as it was")
    before = files_in("run")
    for message, edit in EDITS.items():
        edit()
        assert message in refusal(pretrain)
        shutil.rmtree("text")
        shutil.copytree("as it was", "text")
    assert files_in("run") == before
    same_size()
    assert pretrain("run/corpus")["status"] == "finished"


def test_after_each_edit_of_a_sheet_the_refusal_has_the_command_to_type(bpe):
    command = ["pretrain", "my faq.csv", "--model", "gpt2", "--tokenizer", bpe, "--out", "bot"]
    Path("my faq.csv").write_text("text\n" + "\n".join(TEXTS))
    options = options_for("gpt2", steps=1, size="1x64", tokenizer=bpe) | QUICK
    corpusmill.pretrain("my faq.csv", "gpt2", "bot", **options)
    Path("bot-2").mkdir()
    Path("my faq.csv").write_text("text\n" + "\n".join(TEXTS[::-1]))
    advice = shlex.split(refused_command(*command).splitlines()[-1])
    assert advice == ["corpusmill", *map(str, command[:-1]), "bot-3"]


def test_edited_records_in_memory_are_refused(pretrain):
    records = [{"text": text} for text in TEXTS]
    pretrain(records)
    assert pretrain(records)["status"] == "finished"
    assert "has changed" in refusal(pretrain, [*records, {"text": "More."}])


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_after_a_remount_a_large_input_is_not_read_again(pretrain):
    padding = "x" * 2_000_000
    write_jsonl("text/b.jsonl", ({"text": text, "padding": padding} for text in paragraphs(50, 15)))
    settle()
    pretrain(text_key="text")
    os.utime("text/b.jsonl", (1e9, 1e9))
    assert "add --trust-sizes" in refusal(pretrain)
    assert pretrain(trust_sizes=True)["status"] == "finished"
    os.utime("text/a.jsonl", (1e9, 1e9))
    before = bytes_read()
    assert pretrain()["status"] == "finished"
    assert bytes_read() - before < 50e6
    same_size()
    assert "a.jsonl has changed" in refusal(pretrain)


@pytest.mark.medium
def test_a_signed_url_of_a_test_file_is_not_stored_and_may_be_signed_anew(pretrain):
    write_jsonl("served/test.jsonl", TEXTS[:1])
    handler = partial(SimpleHTTPRequestHandler, directory=os.path.abspath("served"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/test.jsonl?signature="
        result = pretrain(text=f"{url}secret")
        shutil.rmtree("run/selection")
        pretrain(text=f"{url}secret2", steps=3)
        server.shutdown()
    assert trained_texts() == TEXTS[1:]
    assert "secret" not in json.dumps(result)
    assert [name for name, data in files_in("run").items() if b"=secret" in data] == []


def test_a_run_of_the_first_releases_is_mended_by_their_rules_from_the_files_that_they_read(
    pretrain,
):
    """The run is made to look like theirs: the published threshold, and no page among the text."""
    numbered = " ".join(
        f"{word} {n}" if n % 3 == 0 else word for n, word in enumerate(LONG[0].split())
    )
    write_jsonl("text/a.jsonl", [numbered, *LONG[1:]])
    pretrain(rules=True, threshold="min-letter-words=0.8", callback=lambda line: False)
    assert list(dropped("run/selection")) == [0]
    state = json.loads(Path("run/corpusmill-run.json").read_text())
    del state["source_options"]["threshold"]
    state["source_options"] |= {"revision": 0, "raw_formats": False}
    Path("run/corpusmill-run.json").write_text(json.dumps(state))
    Path("run/inputs.json").unlink()
    Path("text/page.html").write_text(f"<html><body><p>{LONG[0]}</p></body></html>")
    assert pretrain(rules=True)["status"] == "finished"
    assert pretrain(rules=True)["status"] == "finished"
    shutil.rmtree("run/corpus")
    shutil.rmtree("run/selection")
    assert pretrain(rules=True, steps=3)["step"] == 3
    assert trained_texts() == LONG[1:]
    same_size()
    assert "has changed" in refusal(pretrain, rules=True)


def test_a_run_stays_on_its_corpus_when_a_reader_is_revised(pretrain, monkeypatch):
    Path("text/page.html").write_text(f"<html><body><p>{LONG[0]}</p></body></html>")
    pretrain()
    before = files_in("run/corpus/chunks")
    monkeypatch.setitem(FORMATS, "html", FORMATS["html"]._replace(revision=99))
    Path("run/inputs.json").unlink()  # With no digests, only the records could show an edit.
    assert pretrain(steps=3)["step"] == 3
    assert files_in("run/corpus/chunks") == before
    shutil.rmtree("run/corpus")
    monkeypatch.setattr(web, "main_text", lambda content: {"text": "Other text."})
    records.extracted.cache_clear()
    assert "with the release that began the run" in refusal(pretrain, steps=4)
    records.extracted.cache_clear()
