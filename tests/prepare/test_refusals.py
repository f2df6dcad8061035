"""`prepare`, `tokenizer` and `cerebras` replace nothing of another's, and say what went wrong."""

import gzip
import json
import re
import resource
import zipfile
from functools import partial
from pathlib import Path

import pytest
from support import cli, files_in, prepare, refusal, sentences, settle, write_jsonl

import corpusmill


def write_config(tokenizer, out):
    setup = {"mode": "pretraining", "output_dir": out, "processes": 1}
    processing = {
        "huggingface_tokenizer": str(tokenizer),
        "max_seq_length": 32,
        "read_hook": "cerebras.modelzoo.data_preparation.data_preprocessing.hooks:text_read_hook",
        "read_hook_kwargs": {"text_key": "text"},
    }
    setup["data"] = {"type": "local", "source": "in.jsonl"}
    Path("config.yaml").write_text(json.dumps({"setup": setup, "processing": processing}))


@pytest.mark.medium
def test_no_other_command_writes_into_a_runs_folders(prose_file, bpe):
    options = {"size": "tiny", "vocab_size": 300, "seq_len": 32, "batch_size": 2, "quiet": True}
    corpusmill.pretrain(prose_file, "gpt2", "run", steps=1, **options)
    before, other = files_in("run"), write_jsonl("other.jsonl", sentences(50))
    Path("link").symlink_to("run/corpus")
    said = [refusal(corpusmill.train_tokenizer, other, "run/tokenizer", vocab_size=300)]
    for out in ("run/corpus", "run/selection", "run/model/more", "link"):
        said.append(refusal(prepare, other, bpe, out))
    write_config(bpe, "run/adapter")
    said.append(refusal(corpusmill.cerebras, "config.yaml"))
    assert [message for message in said if "belongs to the run run," not in message] == []
    assert files_in("run") == before
    assert corpusmill.explain(prose_file, "run/tokenizer", "run/corpus")["up_to_date"]
    assert len(prepare(other, bpe, "run/mine")) == 50


def test_a_tokenizer_that_was_edited_is_not_trained_over():
    train = {"inputs": write_jsonl("in.jsonl", sentences(50)), "out": "t", "quiet": True}
    settle()
    corpusmill.train_tokenizer(**train, vocab_size=300)
    config = Path("t/tokenizer_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": "Mine"}))
    before = files_in("t")
    assert corpusmill.train_tokenizer(**train, vocab_size=300)["up_to_date"]
    assert "was edited" in refusal(corpusmill.train_tokenizer, **train, vocab_size=310)
    assert files_in("t") == before


@pytest.mark.parametrize(("kind", "unit"), [("wordpiece", "words"), ("unigram", "tokens")])
def test_a_tokenizer_that_cannot_write_the_text_is_named(request, capsys, kind, unit):
    tokenizer = request.getfixturevalue(kind)
    assert prepare([{"text": "the name is"}] * 9, tokenizer).report["unknown_share"] == 0
    assert not capsys.readouterr().err
    assert prepare([{"text": "ภาษา ไทย"}] * 9, tokenizer).report["unknown_share"] == 1
    assert f"cannot write this text: 100.0% of the {unit}" in capsys.readouterr().err


def test_an_unknown_word_counts_as_much_as_one_of_many_pieces(wordpiece, bpe):
    records = [{"text": "ภาษา antidisestablishmentarianism"}] * 5000
    assert prepare(records, wordpiece).report["unknown_share"] == pytest.approx(0.5)
    assert prepare(records, bpe).report["unknown_share"] == 0


@pytest.mark.medium
@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("prepare in.jsonl --tokenizer bpe --out out", "out"),
        ("prepare in.zip.gz --tokenizer bpe --out out", "The temporary folder"),
        ("tokenizer in.jsonl --vocab-size 500 --out out", "out"),
        ("cerebras --config config.yaml", "cache"),
    ],
)
def test_a_full_disk_is_named_in_a_plain_error(bpe, monkeypatch, command, place):
    monkeypatch.setenv("CORPUSMILL_CACHE", "cache")
    Path("bpe").symlink_to(bpe)
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.write(write_jsonl("in.jsonl", sentences(500)))
    Path("in.zip.gz").write_bytes(gzip.compress(Path("in.zip").read_bytes()))
    write_config(bpe, "out")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (3000, 3000))
    said = cli(*command.split(), status=2, preexec_fn=limit).stderr.splitlines()[-1]
    assert re.fullmatch(rf"Error: \S*{place}.*: File too large\. Finished work is kept\. .*", said)
    cli(*command.split())
