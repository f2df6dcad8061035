"""That `eval` scores the right text, and keeps with each score what its reader must know."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from curating import CHINESE, paragraphs
from support import prepare, prose, refusal, write_jsonl
from training import train

import corpusmill
from corpusmill._base.estimates import Estimate, shortfall

TEXTS = paragraphs(120, 15)


def evaluate(*models, **options):
    return corpusmill.eval(models, quiet=True, **options)


def trained(corpus, out="run", model="gpt2", **options):
    quick = {"steps": 1, "size": "1x64", "precision": "fp32", "kernels": "reference"}
    train(corpus, model, out, **quick | options)
    return out


def test_a_sheet_is_read_by_the_keys_of_the_run_and_other_text_as_it_is(bpe, run_of):
    rows = (f"{text[:20]},{text[20:50]}\n" for text in TEXTS)
    Path("faq.csv").write_text("Asked,Said\n" + "".join(rows))
    keys = {"prompt_key": "Asked", "completion_key": "Said", "chat_template": "plain"}
    trained(prepare("faq.csv", bpe, **keys))
    Path("test.csv").write_text("Asked,Said\nIs it a class?,It is a name.\n")
    Path("news.txt").write_text("Some other text.")
    other = run_of("gpt2") / "model"
    found = evaluate("run", other, text=["test.csv", "news.txt"])
    for model, asked in zip(
        found["models"], evaluate("run", other, text="test.csv", **keys)["models"], strict=True
    ):
        assert model["text"][0] == asked["text"][0]
        assert model["text"][1]["bytes"] == len("Some other text.")


def test_the_card_has_the_caveats(prose_file):
    corpusmill.train_tokenizer(
        prose_file, "lower", kind="wordpiece", vocab_size=500, lowercase=True, quiet=True
    )
    trained(prepare(prose_file, "lower"), model="bert", validation_fraction=0)
    write_jsonl("test.jsonl", [prose()[0], CHINESE])
    write_jsonl("bad.jsonl", [TEXTS[0], {"other": 1}])
    write_jsonl("pairs.jsonl", [{"good": "It is.", "bad": "IT IS."}])
    files = {"text": ["test.jsonl", "bad.jsonl"], "pairs": "pairs.jsonl"}
    notes = "\n".join(evaluate("run", on_error="skip", sample=20, **files)["notes"])
    card = Path("run/model/README.md").read_text()
    for caveat in (
        "that the model has trained on",
        "of the tokens as unknown",
        "in lower case",
        "leaves out 1 record",
        "A tie counts as wrong",
    ):
        assert caveat in card
        assert caveat in notes
    assert "not clearly better than the floor" in card


def test_what_the_first_run_trained_on_counts_for_the_run_that_began_from_it(bpe):
    trained(prepare(write_jsonl("a.jsonl", TEXTS[:60]), bpe, "a"), "first", validation_fraction=0)
    corpus = prepare(write_jsonl("b.jsonl", TEXTS[60:]), bpe, "b")
    corpusmill.train(corpus, out="run", init="first", steps=1, precision="fp32", quiet=True)
    test = write_jsonl("test.jsonl", TEXTS[:2])
    for model in evaluate("run", "run/model", text=test)["models"]:
        assert "is in 2 documents" in model["text"][0]["caveats"][0]
    shutil.rmtree("b")
    assert (
        "could not be compared" in evaluate("run", text=test)["models"][0]["text"][0]["caveats"][0]
    )


@pytest.fixture
def corpora(bpe):
    for name, texts in (("laws", TEXTS[:60]), ("blog", TEXTS[60:])):
        prepare(write_jsonl(f"{name}.jsonl", texts), bpe, name)


def held_out(corpus, fraction):
    rows = corpusmill.open(corpus).rows(48, split="validation", validation_fraction=fraction)
    return rows.account["documents"]


@pytest.mark.usefixtures("corpora")
def test_each_corpus_of_a_mixture_has_its_row(capsys):
    for name, share in (("a", 0.5), ("m", 0.9)):
        trained({"laws": share, "blog": 1 - share}, name, validation_fraction=0.2)
    laws, blog = held_out("laws", 0.2), held_out("blog", 0.2)
    for model in corpusmill.eval(["a", "m"])["models"]:
        assert {text["file"]: text["documents"] for text in model["text"]} == {
            "validation documents": laws + blog,
            "validation documents of laws": laws,
            "validation documents of blog": blog,
        }
    assert "On validation documents of blog, " in capsys.readouterr().out


@pytest.mark.usefixtures("corpora")
def test_runs_are_compared_on_what_none_has_trained_on(wordpiece, capsys):
    trained("laws", "a", validation_fraction=0.5)
    trained("laws", "b", validation_fraction=0.2)
    counts = [model["text"][0]["documents"] for model in evaluate("a", "b")["models"]]
    assert counts == [held_out("laws", 0.2)] * 2
    assert "not known whether" in evaluate("a", "b/model")["models"][1]["text"][0]["caveats"][0]

    trained(prepare("laws.jsonl", wordpiece, "pieces"), "c", "bert", validation_fraction=0.2)
    corpusmill.eval(["a", "c"], sample=20)
    table = capsys.readouterr().out
    assert "validation documents for c: " in table
    assert "those scores do not compare" in table


@pytest.mark.parametrize(
    ("gap", "caveats"),
    [(1, []), (0, ["That is not clearly better than it."]), (-1, ["That is worse than it."])],
)
def test_a_card_tells_a_clear_loss_from_a_tie(gap, caveats):
    assert shortfall(Estimate.mean(gap + np.linspace(-1, 1, 20)), "it") == caveats


def test_a_corpus_and_a_missing_folder_are_named_as_such(corpus_path):
    assert "is a corpus, and not a model" in refusal(corpusmill.sample, corpus_path, "A")
    assert "is no folder here" in refusal(corpusmill.sample, "./a/b/gone", "A")
