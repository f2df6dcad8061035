"""What `finetune` leaves out or merges before it trains, and what it refuses."""

import json
import shutil
from pathlib import Path

import pytest
from curating import CHINESE
from support import files_in, prepare, refusal, write_jsonl
from training import train

import corpusmill

ROWS = [(f"Text number {n}", "ab"[n % 2]) for n in range(40)]


def write(name, rows):
    return write_jsonl(name, [{"text": text, "label": label} for text, label in rows])


@pytest.fixture
def finetune(run_of):
    def call(model=None, out="run", **options):
        usual = {"epochs": 1, "precision": "fp32", "kernels": "reference", "quiet": True}
        return corpusmill.finetune(model or run_of("bert"), "a.jsonl", out=out, **usual | options)

    write("a.jsonl", ROWS)
    return call


def card():
    return Path("run/model/README.md").read_text()


def test_test_examples_are_left_out_and_the_run_can_be_scored_on_another_file(finetune):
    write("test.jsonl", [(text.upper(), label) for text, label in ROWS[:10]])
    result = finetune(test="test.jsonl", validation=write("dev.jsonl", [ROWS[0], ("New", "a")]))
    assert (result["left_out"], result["count"]) == (11, 10)
    assert "| Examples | 30, in" in card()
    assert not any("trained on" in caveat for caveat in result["caveats"])

    later = write("later.jsonl", [*ROWS[8:13], ("Other", "c"), ("No label", None)])
    finetune(test=later, validation="dev.jsonl")
    for caveat in ("3 of the 6 examples were also trained on", "not taught", "leave out 1 row"):
        assert caveat in card()
    assert "has every text of" in refusal(finetune, test="a.jsonl", validation="dev.jsonl")


def test_the_test_file_does_not_choose_the_epoch(finetune):
    test = write("test.jsonl", [(f"Other {n}", "ab"[n % 2]) for n in range(8)])
    assert finetune(test=test, validation=test)["left_out"] == 8
    assert "| Examples | 36, in" in card()


def test_the_training_file_is_no_test_file(finetune):
    assert "Leave out --test" in refusal(finetune, test=write("copy.jsonl", ROWS[::-1]))
    assert not Path("run").exists()


def test_labels_that_differ_in_case_or_spaces_are_one_and_the_card_has_the_caveats(finetune):
    labels = ["çok iyi", "çok iyi", "ÇOK  İYİ", "kızgın", "kızgın", "KIZGIN", "sinir", "sınır"]
    write("a.jsonl", [(text, labels[n % 8]) for n, (text, _) in enumerate(ROWS)])
    finetune()
    config = json.loads(Path("run/model/config.json").read_text())
    assert set(config["label2id"]) == {"çok iyi", "kızgın", "sinir", "sınır"}
    assert "also chose the epoch" in card()
    assert (
        finetune(test=write("test.jsonl", [("New", "Sinir")]))["labels"]["sinir"]["examples"] == 1
    )


def test_a_tokenizer_that_cannot_write_the_examples_stops_it(finetune, prose_file, wordpiece):
    train(prepare(prose_file, wordpiece), "bert", "bert", steps=1, size="1x64", precision="fp32")
    write("a.jsonl", [(CHINESE[n : n + 8], label) for n, (_, label) in enumerate(ROWS)])
    assert "cannot write a.jsonl" in refusal(finetune, "bert")
    assert not Path("run").exists()


def test_an_edited_model_is_not_trained_over(finetune):
    accuracy, config = finetune()["accuracy"], Path("run/model/config.json")
    config.write_text(config.read_text().replace('"a"', '"apple"'))
    before = files_in("run/model", but=["README.md"])
    assert finetune()["accuracy"] == accuracy
    assert files_in("run/model", but=["README.md"]) == before
    config.write_text(config.read_text().replace('"apple"', "apple"))
    assert "config.json is not valid JSON" in refusal(finetune)


def test_a_finished_run_does_not_pass_for_one_of_newer_weights(finetune, run_of, corpus_path):
    shutil.copytree(run_of("bert"), "bert")
    finetune("bert")
    train(corpus_path, "bert", "bert", steps=4, precision="fp32")
    assert "--out run-2" in refusal(finetune, "bert")
    assert "belongs to the run" in refusal(finetune, "bert", "bert/evaluations")
