"""Helpers for the tests of training."""

import json
import time
from pathlib import Path
from unittest import mock

from support import wait_for

import corpusmill

FAMILIES = ["gpt2", "llama", "bert", "roberta", "modernbert", "longformer", "bigbird"]


def options_for(model, **options):
    seq_len = 192 if model == "bigbird" else 96 if model == "longformer" else 48
    return {"size": "2x64", "seq_len": seq_len, "batch_size": 4, "quiet": True} | options


def train(corpus, model="gpt2", out="run", **options):
    return corpusmill.train(corpus, model, out, **options_for(model, **options))


def weights(run="run"):
    return Path(run, "model", "model.safetensors").read_bytes()


def metrics(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def losses(run="run"):
    return [(line["step"], line["loss"], line["lr"]) for line in metrics(run)]


def checkpoints(run="run"):
    return sorted(Path(run).glob("checkpoints/step-????????"))


def steps_logged(run="run"):
    try:
        return Path(run, "metrics.jsonl").read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0


def pretrain_on_a_sample(tokens, out="run", inputs="text", least_input=0, **options):
    """Let even a small input be sampled. Each step has about 1,000 tokens."""
    from corpusmill._pretrain import sample_plan

    usual = options_for("gpt2", batch_size=20, tokenizer="tokenizer", validation_fraction=0.05)
    usual |= {"precision": "fp32", "kernels": "reference", "workers": 1, "chunk_size": "10kB"}
    with mock.patch.multiple(sample_plan, LEAST_INPUT=least_input, LEAST_TOKENS=1000):
        return corpusmill.pretrain(inputs, "gpt2", out, tokens=tokens, **usual | options)


def pretrain_slowly():
    """Once the corpus is made, train only while there is a file `go`."""
    from corpusmill._pretrain import command

    def train_later(*args, real=command.train_in):
        Path("prepared").touch()
        wait_for(Path("go").exists)
        return real(*args)

    def pause(line):
        time.sleep(0.1)
        wait_for(Path("go").exists)

    command.train_in = train_later
    options = options_for("gpt2", vocab_size=300, budget="10m", checkpoint_every=2, workers=1)
    options |= {"kernels": "reference", "precision": "fp32"}
    corpusmill.pretrain("in.jsonl", "gpt2", "run", callback=pause, **options)
