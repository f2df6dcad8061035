"""The cells of the Colab notebook, run again and again as a student would."""

import json
from pathlib import Path

import pytest
import torch
from curating import paragraphs
from support import ROOT, copy_as_chat_model, refusal, write_jsonl

from corpusmill._run.folder import Run

OPTIONS = {"steps": 2, "batch_size": 2, "seq_len": 48, "vocab_size": 300, "precision": "fp32"}
SETTINGS = {"TEXT": "text", "RUN": "run", "SIZE": "1x64", "BUDGET": None, "LANGUAGE": "en"}
SETTINGS |= {"START": None}


def run_all(**settings):
    """The settings are put back after each cell, so they hold as if they had been filled in."""
    write_jsonl("text/a.jsonl", paragraphs(40, 30))
    names = {}
    for cell in json.loads((ROOT / "examples" / "colab.ipynb").read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
            names |= SETTINGS | {"OPTIONS": OPTIONS} | settings


def test_a_test_file_and_a_labelled_one_may_be_filled_in_later():
    run_all()
    write_jsonl("test.jsonl", paragraphs(40, 30)[:4])
    rows = [{"text": text, "label": n % 2} for n, text in enumerate(paragraphs(20, 15))]
    write_jsonl("text/labelled.jsonl", rows)
    run_all(TEST_TEXT="test.jsonl", LABELLED="text/labelled.jsonl")
    assert "that the model has trained on" in Path("run/model/README.md").read_text()
    assert Path("run-classifier/model/model.safetensors").exists()


@pytest.mark.medium
def test_it_starts_from_a_published_model_and_learns_a_sheet(run_of, small_gpt2):
    copy_as_chat_model(small_gpt2, "chat-model")
    Path("faq.csv").write_text("Question,Answer\nIs it a class?,No.\nWhat is it?,A name.\n")
    start = {"START": run_of("bert"), "SIZE": None, "OPTIONS": OPTIONS | {"vocab_size": None}}
    run_all(**start, SHEET="faq.csv", CHAT_MODEL="chat-model")
    assert Run("run").read_state().recipe.start.layers == 2
    assert Run("run-bot").read_state().recipe.learns_answers


def test_in_colab_it_insists_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cells = json.loads((ROOT / "examples" / "colab.ipynb").read_text("utf-8"))["cells"]
    settings, _, training = ["".join(c["source"]) for c in cells if c["cell_type"] == "code"][:3]
    write_jsonl("text/a.jsonl", paragraphs(40, 30))
    names = {}
    exec(settings, names)
    names |= SETTINGS | {"OPTIONS": OPTIONS, "IN_COLAB": True}
    assert "Change runtime type" in refusal(exec, training, names)
    assert not Path("run").exists()
    exec(training, names | {"DEVICE": "cpu"})
    assert Path("run/model").exists()
