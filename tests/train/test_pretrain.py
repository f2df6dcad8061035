import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from forks import in_a_process
from support import chunks_in, cli, files_in, prose, refusal, wait_for, write_jsonl
from training import options_for, steps_logged, weights

import corpusmill


def pretrain(model="bert", out="drive/run", inputs="drive/text", **options):
    options = options_for(model, steps=10, vocab_size=500, workers=1) | options
    return corpusmill.pretrain(inputs, model, out, **options)


@pytest.fixture(autouse=True)
def _text():
    write_jsonl("drive/text/a.jsonl", prose()[:200])


@pytest.mark.parametrize(("model", "kind"), [("bert", "WordPiece"), ("longformer", "BPE")])
def test_the_tokenizer_suits_the_model(model, kind):
    pretrain(model, steps=1)
    assert json.loads(Path("drive/run/model/tokenizer.json").read_text())["model"]["type"] == kind


@pytest.mark.medium
def test_killed_in_every_stage_it_ends_with_the_unbroken_weights():
    options = {"chunk_size": "2kB", "checkpoint_every": 2, "steps": 40}
    run, text = os.path.abspath("drive/run"), os.path.abspath("drive/text")
    for has_begun in (
        Path(run, "corpusmill-run.json").exists,
        lambda: len(chunks_in(f"{run}/corpus")) > 2,
        lambda: steps_logged(run) > 4,
    ):
        all_options = options_for("bert", vocab_size=500, workers=1, **options)
        process = in_a_process(corpusmill.pretrain, text, "bert", run, **all_options)
        wait_for(has_begun, process.is_alive)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    pretrain(**options)
    pretrain(out="unbroken", **options)
    assert weights(run) == weights("unbroken")


def test_once_training_has_begun_the_raw_text_is_not_needed(forbid_tokenizing):
    pretrain()
    tokenizer = files_in("drive/run/tokenizer")
    shutil.rmtree("drive/text")
    shutil.move("drive", "mounted-elsewhere")
    forbid_tokenizing()
    assert pretrain(out="mounted-elsewhere/run", steps=20)["step"] == 20
    assert files_in("mounted-elsewhere/run/tokenizer") == tokenizer


@pytest.mark.medium
@pytest.mark.parametrize(
    "lost",
    ["chunks/*/*.chunk", "tokenizers/*/tokenizer.json", "manifest.json", "../tokenizer/t*.json"],
)
def test_what_the_drive_lost_is_made_again(lost):
    pretrain()
    for path in Path("drive/run/corpus").glob(lost):
        path.write_bytes(bytes(path.stat().st_size))
    pretrain(steps=20)
    pretrain(out="unbroken", steps=20)
    assert weights("drive/run") == weights("unbroken")


@pytest.mark.medium
def test_mending_needs_the_text_as_it_was():
    pretrain()
    chunks_in("drive/run/corpus")[0].unlink()
    write_jsonl("drive/text/a.jsonl", prose()[:201])
    assert "Put the text back" in refusal(pretrain, steps=20)
    assert "only from the text" in refusal(pretrain, inputs="drive/run/corpus", steps=20)
    write_jsonl("drive/text/a.jsonl", prose()[:200])
    assert pretrain(steps=20)["step"] == 20


@pytest.mark.medium
def test_a_trial_on_other_text_does_not_leave_its_tokenizer():
    pretrain(inputs=write_jsonl("trial.jsonl", ["z y " * 99, "y z " * 99]), time_limit="0s")
    pretrain()
    pretrain(out="fresh")
    assert weights("drive/run") == weights("fresh")


@pytest.mark.medium
def test_other_text_or_another_tokenizer_is_refused_by_name(bpe):
    pretrain()
    assert "began with --vocab-size 500" in refusal(pretrain, vocab_size=400)
    assert "began with no --tokenizer" in refusal(pretrain, tokenizer=bpe)
    assert "this call has the input" in refusal(pretrain, inputs=write_jsonl("other.jsonl", ["a"]))
    assert "a.jsonl has changed" in refusal(
        pretrain, inputs=write_jsonl("text/a.jsonl", ["a"]).parent
    )
    assert pretrain(kind="wordpiece", lowercase=False)["status"] == "finished"


def test_a_later_call_may_leave_out_the_hook_and_write_a_size_another_way():
    Path("hook.py").write_text("def shape(record, end):\n    return record['text'] + end\n")
    pretrain(steps=1, hook="hook.py:shape", hook_arg="end=!", max_record_size="100000")
    assert pretrain(steps=2, hook_arg="end=!", max_record_size=100000)["step"] == 2
    assert "began with --hook-arg" in refusal(pretrain, hook_arg="end=?")


def test_a_mistake_in_the_training_options_is_found_before_any_tokenizing():
    assert "too short for this BigBird" in refusal(pretrain, "bigbird", seq_len=64)
    assert "Write it like" in refusal(pretrain, time_limit="soon")
    assert not Path("drive/run").exists()


@pytest.mark.medium
def test_the_commands_from_text_to_a_sample(bpe):
    flags = ("--size", "tiny", "--steps", 2, "--batch-size", 2, "--json")
    done = cli(
        "pretrain", "drive", "--model", "gpt2", "--tokenizer", bpe, "--out", "drive/run", *flags
    )
    assert json.loads(done.stdout)["model"] == os.path.abspath("drive/run/model")
    done = cli("train", "drive/run/corpus", "--model", "bert", "--out", "masked", *flags)
    assert json.loads(done.stdout)["status"] == "finished"
    assert cli("sample", "masked", "Türkiye [MASK].").stdout.startswith("Türkiye")


@pytest.mark.medium
def test_one_command_curates_trains_and_scores():
    write_jsonl("test.jsonl", prose()[7:9])
    write_jsonl("pairs.jsonl", [{"good": "It is a class.", "bad": "It a is class."}])
    files = {"text": "test.jsonl", "pairs": "pairs.jsonl", "exclude": "test.jsonl"}
    assert "missing.txt" in refusal(pretrain, **files | {"text": "missing.txt"})
    assert not Path("drive/run").exists()
    assert "text" not in pretrain("gpt2", callback=lambda line: False, **files)
    result = pretrain("gpt2", **files)
    (alone,) = corpusmill.eval("drive/run", text="test.jsonl", pairs="pairs.jsonl")["models"]
    assert (result["text"], result["pairs"]) == (alone["text"], alone["pairs"])
    assert "test-overlap" in Path("drive/run/selection/dropped.jsonl").read_text()
    assert not Path("drive/run/heartbeat.json").exists()
