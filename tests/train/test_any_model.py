"""A run, finished or not, a checkpoint and a folder are all models."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import files_in, flip_a_byte, prepare, prose, refusal, write_jsonl
from training import checkpoints, metrics, train

import corpusmill


@pytest.fixture(params=["gpt2", "bert"])
def unfinished(request, run_of):
    """A run as a kill leaves it: there are checkpoints, and no model."""
    shutil.copytree(run_of(request.param), "run")
    Path("run/model").rename("folder")
    return request.param


def forms():
    return ["folder", "run", checkpoints()[-1]]


def bits(model):
    text = write_jsonl("text.jsonl", prose()[:1])
    found = corpusmill.eval(model, text=text, sample=20, seq_len=48, quiet=True)
    return found["models"][0]["text"][0]["bits_per_byte"]


def test_eval_and_sample_give_the_same_for_each_form(unfinished):
    assert len({bits(model) for model in forms()}) == 1
    texts = {corpusmill.sample(model, "The", tokens=5, quiet=True)["text"] for model in forms()}
    assert len(texts) == 1
    assert bits(checkpoints()[0]) != bits("run")


def test_init_and_tokenizer_take_each_form(unfinished, corpus_path):
    file, results = write_jsonl("text.jsonl", prose()[:9]), set()
    for number, model in enumerate(forms()):
        corpus = prepare(file, model, f"corpus{number}")
        options = {"init": model, "seq_len": 48, "batch_size": 2, "steps": 1, "quiet": True}
        corpusmill.train(corpus.path, out=f"new{number}", **options)
        results.add(Path(f"new{number}/model/model.safetensors").read_bytes())
    assert len(results) == 1


def test_export_writes_the_folder_that_finishing_would(unfinished):
    assert corpusmill.export("run", "hf", "out", quiet=True)["step"] == 3
    torch.testing.assert_close(*(load_file(f"{f}/model.safetensors") for f in ("out", "folder")))
    task = "text-generation" if unfinished == "gpt2" else "fill-mask"
    assert transformers.pipeline(task, "out").tokenizer.vocab_size == 600

    Path("out/notes.txt").write_text("mine")
    assert corpusmill.export(checkpoints()[0], "hf", "out", quiet=True)["step"] < 3
    assert "checkpoint of an unfinished run" in Path("out/README.md").read_text()
    assert Path("out/notes.txt").read_text() == "mine"


def test_export_refuses_to_mix_things_up(run_of, corpus_path):
    run = run_of("gpt2")
    shutil.copytree(run / "model", "theirs")
    before = files_in("theirs")
    assert "theirs" in refusal(corpusmill.export, run, "hf", "theirs")
    assert files_in("theirs") == before
    assert "For its model, give hf" in refusal(corpusmill.export, run, "parquet", "out")
    assert "run" in refusal(corpusmill.export, corpus_path, "hf", "out")
    assert "--seq-len is for a corpus" in refusal(corpusmill.export, run, "hf", "out", seq_len=8)


def test_a_run_passes_over_a_damaged_checkpoint_but_naming_it_is_an_error(unfinished):
    *_, earlier, newest = checkpoints()
    flip_a_byte(newest / "state.bin", 1000)
    before = files_in("run/checkpoints")
    assert bits("run") == bits(earlier)
    assert "Name another checkpoint" in refusal(bits, newest)
    assert files_in("run/checkpoints") == before


def test_the_score_at_step_0_is_that_of_the_model_before_init(run_of, corpus_path):
    source = run_of("gpt2")
    options = {"seq_len": 48, "batch_size": 4, "steps": 1, "precision": "fp32", "quiet": True}
    corpusmill.train(corpus_path, init=source, out="run", **options)
    before, after = metrics(source)[-1], metrics()[0]
    for name in ("val_loss", "val_bits_per_byte"):
        assert after[f"initial_{name}"] == pytest.approx(before[name], rel=1e-6)
        assert after[name] != after[f"initial_{name}"]


def test_bits_per_byte_in_training_agree_with_eval(corpus_path):
    result = train(corpus_path, steps=2)
    [scored] = corpusmill.eval("run", quiet=True)["models"][0]["text"]
    assert result["val_bits_per_byte"] == pytest.approx(scored["bits_per_byte"], rel=0.03)


def test_each_corpus_of_a_mixture_has_a_validation_loss(corpus_path, bpe):
    prepare(write_jsonl("digits.jsonl", [f"{i} " + "0 " * 40 for i in range(400)]), bpe, "digits")
    train({corpus_path: 1, "digits": 9}, steps=12, warmup_steps=1)
    last = metrics()[-1]
    assert last["val_loss/digits"] < last["val_loss"] < last[f"val_loss/{Path(corpus_path).name}"]


@pytest.mark.medium
def test_sample_says_what_of_its_input_it_does_not_read(run_of, capsys):
    corpusmill.sample(run_of("gpt2"), prose()[0] * 9, tokens=1)
    assert "reads only the last 24" in capsys.readouterr().err
