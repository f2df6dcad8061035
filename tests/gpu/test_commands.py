"""Each command on a GPU, at a size that a user might choose. A test is a part of `make gpu`.

The text is the source code of the installed libraries, and Python's documentation.
"""

import functools
import itertools
import random
import sysconfig
import time
from pathlib import Path

import pytest
import torch
import transformers
from real_gpu import DEVICE, IS_CPU, IS_TRIAL, MARKS
from searching import pairs, write_pairs
from support import prose, write_jsonl
from training import metrics

import corpusmill
from corpusmill._run import serving

pytestmark = MARKS

SIZE = "2x64" if IS_TRIAL else "4x256"
ON_DEVICE = {"device": DEVICE, "quiet": True}


def code(size):
    """Yield pieces of source files, up to so many characters."""
    folders = [Path(module.__file__).parent for module in (torch, transformers)]
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for path in itertools.chain(files, *(sorted(folder.rglob("*.py")) for folder in folders)):
        text = path.read_text("utf-8", "replace")
        yield from (text[start : start + 4000] for start in range(0, len(text), 4000))
        if (size := size - len(text)) < 0:
            return


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Gives a model of any family that has learnt some code."""
    folder = tmp_path_factory.mktemp("base")
    text = write_jsonl(folder / "code.jsonl", code(5e5 if IS_TRIAL else 1e7))
    vocab_size = 600 if IS_TRIAL else 8000
    corpusmill.train_tokenizer(text, folder / "bpe", vocab_size=vocab_size, quiet=True)
    corpus = corpusmill.prepare(text, folder / "bpe", folder / "corpus", quiet=True).path

    @functools.cache
    def model(family):
        shape = {"seq_len": 64, "batch_size": 8} if IS_TRIAL else {"seq_len": 256, "batch_size": 32}
        options = {"size": SIZE, "steps": 40 if IS_TRIAL else 300, **shape, **ON_DEVICE}
        return corpusmill.train(corpus, family, folder / family, **options)["model"]

    return model


@pytest.fixture
def documentation():
    return write_jsonl("prose.jsonl", prose()[:200] if IS_TRIAL else prose())


def timed(function, *args, **kwargs):
    began = time.monotonic()
    return function(*args, **kwargs), time.monotonic() - began


def progress(result, run="run"):
    """Describe a run. Return that, and its validation loss before the first step."""
    lines = metrics(run)
    first, speed = lines[0]["initial_val_loss"], lines[len(lines) // 2]["tokens_per_second"]
    computed = ", ".join([result["precision"], *result["kernels"]])
    losses = f"validation loss {first:.3f} to {result['val_loss']:.3f}"
    return f"{losses}, {result['skipped_steps']} skipped, {speed:,.0f} tokens/s, {computed}", first


def test_budget(as_t4, figure, capsys):
    """The notebook's command, with a stop on the way."""
    budget, steps_before_the_stop = (45, 3) if IS_TRIAL else (150, 30)
    text = write_jsonl("code.jsonl", code(1e6 if IS_TRIAL else 1e8))
    options = {"budget": f"{budget}s", "near_duplicates": True, "device": DEVICE}
    run = functools.partial(corpusmill.pretrain, text, "bert", "run", **options)
    began = time.time()
    stopped = run(callback=lambda line: line["step"] < steps_before_the_stop)
    result, seconds = run(), time.time() - began
    described, first = progress(result)
    figure(f"size {result['size']}, {result['tokens']:,} tokens, {described}")
    figure(f"first step after {metrics()[0]['time'] - began:.0f} s, end after {seconds:.0f} s")
    assert (stopped["status"], result["status"]) == ("stopped", "finished")
    assert [line["step"] for line in metrics()] == list(range(1, result["steps"] + 1))
    assert result["val_loss"] < first
    assert seconds < 1.15 * budget
    assert seconds > 0.7 * budget or "passes over its text" in capsys.readouterr().err
    assert IS_TRIAL or result["size"] != "2x64"


def test_sample(base, figure):
    """The likeliest tokens are those that the CPU finds."""
    causal, masked, prompt = base("llama"), base("bert"), "def __init__(self"
    write = functools.partial(corpusmill.sample, causal, prompt, quiet=True)
    on_cpu = write(tokens=8, temperature=0, device="cpu")
    assert write(tokens=8, temperature=0, device=DEVICE) == on_cpu
    drawn, seconds = timed(write, tokens=100, device=DEVICE)
    figure(f"{seconds:.1f} s for {drawn['text'][:60]!r}")
    assert write(tokens=100, device=DEVICE) == drawn

    write_jsonl("prompts.jsonl", [prompt, "import", prompt])
    options = {"tokens": 8, "temperature": 0, **ON_DEVICE}
    corpusmill.sample(causal, input="prompts.jsonl", out="written.jsonl", **options)
    first, _, third = Path("written.jsonl").read_text().splitlines()
    assert first == third
    assert len(corpusmill.chat(causal, [prompt], **options)["messages"]) == 2

    ours, theirs = (
        corpusmill.sample(masked, "def __init__([MASK]):", device=device)["masks"][0][0]
        for device in (DEVICE, "cpu")
    )
    assert ours["probability"] == pytest.approx(theirs["probability"], rel=0.01)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_eval(base, family, precision, figure):
    """The scores are those of the CPU."""
    text = write_jsonl("text.jsonl", prose()[:10])
    sentences = [" ".join(text.split()[:10]) for text in prose()[:20]]
    swapped = [{"good": good, "bad": " ".join(good.split()[::-1])} for good in sentences]
    files = {"text": text, "pairs": write_jsonl("pairs.jsonl", swapped), "sample": 100}

    def scores(**options):
        [found] = corpusmill.eval(base(family), **files, **options, quiet=True)["models"]
        return found["text"][0]["bits_per_byte"], found["pairs"][0]["accuracy"]

    expected, exact = scores(device="cpu"), scores(device=DEVICE)
    half = scores(device=DEVICE, precision=precision)
    figure(f"bits per byte {expected[0]:.4f} on the CPU, {exact[0]:.4f}, in half {half[0]:.4f}")
    assert exact[0] == pytest.approx(expected[0], abs=1e-3)
    assert half[0] == pytest.approx(expected[0], abs=0.03)
    assert (exact[1], half[1]) == pytest.approx((expected[1], expected[1]), abs=0.16)


def test_finetune_classify(base, precision, figure):
    """Is a text code or prose?"""
    count = 100 if IS_TRIAL else 500
    kinds = {"code": list(code(4000 * count)), "prose": prose()}
    rows = [{"text": x[:200], "label": kind} for kind in kinds for x in kinds[kind][:count]]
    random.Random(0).shuffle(rows)
    train, test = write_jsonl("train.jsonl", rows[40:]), write_jsonl("test.jsonl", rows[:40])
    options = {"test": test, "precision": precision, "epochs": 6, **ON_DEVICE}
    result, seconds = timed(corpusmill.finetune, base("bert"), train, "classify", "run", **options)
    figure(f"accuracy {result['accuracy']:.2f}, floor {result['floor']:.2f}, {seconds:.0f} s")
    assert result["accuracy"] > result["floor"] + 0.1
    [on_cpu] = corpusmill.eval("run", test=test, device="cpu", quiet=True)["models"][0]["test"]
    assert on_cpu["accuracy"] == pytest.approx(result["accuracy"], abs=0.03)
    assert corpusmill.sample("run", rows[0]["text"], **ON_DEVICE)["labels"]


def test_finetune_embed(base, precision, figure):
    write_pairs("train.csv", pairs(240))
    write_pairs("test.csv", tested := list(pairs(48, seed=1)))
    options = {"test": "test.csv", "precision": precision, "epochs": 10, **ON_DEVICE}
    options["micro_batch_size"] = 16  # With this, the gradient is cached.
    model = base("bert")
    result, seconds = timed(corpusmill.finetune, model, "train.csv", "embed", "run", **options)
    figure(f"MRR {result['mrr']:.2f}, BM25 {result['baseline']:.2f}, {seconds:.0f} s")
    assert result["mrr"] > result["baseline"] + 0.2
    passages = write_jsonl("passages.jsonl", sorted({passage for _, passage in tested}))
    ours, theirs = (
        corpusmill.search("run", passages, tested[0][0], device=device, quiet=True)["results"][0]
        for device in (DEVICE, "cpu")
    )
    assert ours["score"] == pytest.approx(theirs["score"], abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_lora(base, documentation, family, precision, figure):
    """The merged model is the base with its adapter, and has learnt."""
    options = {"lora": 8, "steps": 12 if IS_TRIAL else 60, "batch_size": 8, "precision": precision}
    options |= {"init": base(family), **ON_DEVICE}
    result = corpusmill.pretrain(documentation, out="run", **options)
    described, first = progress(result)
    figure(described)
    assert result["val_loss"] < first

    import peft

    auto = transformers.AutoModelForCausalLM
    auto = auto if family == "llama" else transformers.AutoModelForMaskedLM
    unmerged = peft.PeftModel.from_pretrained(auto.from_pretrained(base(family)), "run/adapter")
    ids = torch.arange(5, 45)[None]
    gap = auto.from_pretrained("run/model")(ids).logits - unmerged(ids).logits
    assert gap.abs().max() < 1e-3


def test_large(base, documentation, as_t4, figure, monkeypatch, capsys):
    """A T4 trains adapters on a model of Qwen2.5 3B's shape, and then samples and scores it."""
    shape = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
    shape |= {"num_attention_heads": 16, "vocab_size": 151936}
    if IS_TRIAL:
        shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
        shape |= {"num_attention_heads": 2, "vocab_size": 640}
        monkeypatch.setattr(serving, "_free_on_host", lambda: 0)
        monkeypatch.setattr(serving, "_FP32_SHARE", 0)
    config = transformers.Qwen2Config(num_key_value_heads=2, tie_word_embeddings=True, **shape)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained("large")
    del model
    transformers.AutoTokenizer.from_pretrained(base("llama")).save_pretrained("large")
    corpus = corpusmill.prepare(documentation, "large", "corpus", quiet=True).path

    options = {"lora": 16, "steps": 6, "batch_size": 4, "seq_len": 64 if IS_TRIAL else 512}
    options |= {"init": "large", **ON_DEVICE}
    result, seconds = timed(corpusmill.train, corpus, out="run", **options)
    figure(f"{result['parameters']:,} parameters, {progress(result)[0]}, {seconds:.0f} s")
    assert Path("run/adapter/adapter_model.safetensors").exists()

    capsys.readouterr()
    _, writing = timed(corpusmill.sample, "run", "The", tokens=30, device=DEVICE)
    text = write_jsonl("text.jsonl", prose()[: 10 if IS_TRIAL else 200])
    scores, scoring = timed(corpusmill.eval, "run/model", text=text, device=DEVICE)
    figure(f"sample {writing:.0f} s, eval {scoring:.0f} s")
    assert capsys.readouterr().err.count("is loaded in " + "fp16" * (not IS_CPU)) == 2
    assert scores["models"][0]["text"][0]["perplexity"] < 5 * shape["vocab_size"]


@pytest.mark.parametrize("options", [{}, {"lora": 8}], ids=["whole", "adapters"])
def test_dpo(base, options, precision, figure):
    """It learns to prefer one ending, also after prompts that it has not seen."""
    answers = {"chosen": " return self", "rejected": " import os"}
    records = [{"prompt": text[:60], **answers} for text in prose()[:200]]
    model = base("llama")
    corpus = corpusmill.prepare(write_jsonl("pairs.jsonl", records), model, "pairs", quiet=True)
    options = {"objective": "dpo", "precision": precision, **options, **ON_DEVICE}
    result = corpusmill.train(corpus.path, out="run", init=model, **options)
    figure(f"margin {result['val_margin']:.3f}, {progress(result)[0]}")
    assert metrics()[0]["loss"] == pytest.approx(0.693, abs=0.01)
    assert result["val_accuracy"] > 0.9


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_transfer(base, documentation, family, precision, figure):
    """Under a new tokenizer, the run begins and ends as it does on the CPU."""
    options = {"size": SIZE, "kind": "bpe", "vocab_size": 500 if IS_TRIAL else 2000, "steps": 10}
    options |= {"seq_len": 64, "batch_size": 8, "transfer": base(family), "quiet": True}
    run = functools.partial(corpusmill.pretrain, documentation, family, **options)
    result, on_cpu = run("run", device=DEVICE, precision=precision), run("cpu", device="cpu")
    described, first = progress(result)
    figure(f"{described}; on the CPU {on_cpu['val_loss']:.3f}")
    assert first == pytest.approx(progress(on_cpu, "cpu")[1], abs=0.03)
    assert result["val_loss"] == pytest.approx(on_cpu["val_loss"], abs=0.1)
