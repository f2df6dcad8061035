"""Every command that can use a device, on a stand-in for a T4 and for an H100.

The fixture `gpu` fails a test for a tensor on the wrong device, for a second wait in a step, and
for a step that takes more memory than was estimated.
"""

import math
from functools import partial
from pathlib import Path

import pytest
import stand_in_gpu
import torch
from kernel_models import LLAMA_LIKE
from ranks import configuration, until
from safetensors.torch import load_file
from searching import pairs, write_pairs
from support import prepare, prose, sentences, write_jsonl
from training import FAMILIES, losses, metrics, train, weights

import corpusmill
from corpusmill._model.kernels.attention import BLOCKWISE, EFFICIENT, FLASH
from corpusmill._model.kernels.switching import COMPILED, FUSED_LOSS, TARGETS_ONLY, TF32
from corpusmill._run.folder import Run
from corpusmill._train import doctor, loop

pytestmark = pytest.mark.stand_in_gpu

TEXTS = sentences(24)
EXAMPLES = {
    "classify": [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(TEXTS)],
    "multilabel": [{"text": text, "labels": list("abc"[: n % 4])} for n, text in enumerate(TEXTS)],
    "regress": [{"text": text, "score": len(text) / 7} for text in TEXTS],
    "tag": [
        {"tokens": text.split(), "tags": ["AB"[len(word) % 2] for word in text.split()]}
        for text in TEXTS
    ],
}
PREFERENCES = [
    {"prompt": text[:40], "chosen": " the class of it", "rejected": " no name"} for text in TEXTS
]


def records(count):
    return write_jsonl("in.jsonl", prose()[:count])


def kernels_for(gpu, family):
    attention = FLASH if gpu.is_sm80_or_later else EFFICIENT
    if family == "bigbird" or (family == "longformer" and attention != FLASH):
        attention = BLOCKWISE
    has_bert_layers = family in ("bert", "roberta", "longformer", "bigbird")
    return [attention, FUSED_LOSS, *[TARGETS_ONLY] * has_bert_layers, COMPILED]


def assert_trained_on(gpu, result, steps):
    assert (result["device"], result["precision"], gpu.steps) == ("cuda", gpu.half, steps)
    assert any("grad_norm" in line for line in metrics())  # A skipped step has none.


def on_both(gpu, command, *args, **options):
    """Return a command's result on the GPU, and on the CPU."""
    gpu.reset_peak()
    before = gpu.allocated()
    results = [command(*args, device=name, quiet=True, **options) for name in ("auto", "cpu")]
    assert gpu.peak() > before
    return results


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_learns_as_on_a_cpu(gpu, short_corpus, family):
    result = train(short_corpus, family, steps=3)
    assert_trained_on(gpu, result, 3)
    assert result["kernels"] == kernels_for(gpu, family)
    plain = {"device": "cpu", "precision": "fp32", "kernels": "reference"}
    assert train(short_corpus, family, "cpu", steps=3, **plain)["device"] == "cpu"
    for name in ("loss", "grad_norm"):
        found, expected = ([line[name] for line in metrics(run)] for run in ("run", "cpu"))
        assert found == pytest.approx(expected, rel=0.01 if name == "loss" else 0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_without_kernels(gpu, short_corpus, family):
    result = train(short_corpus, family, steps=2, kernels="reference")
    assert_trained_on(gpu, result, 2)
    assert result["kernels"] == []


@pytest.mark.parametrize("model_type", ["qwen3", "mixtral", "bloom"])
def test_other_architectures(gpu, short_corpus, model_type):
    changes = {"mixtral": {"num_local_experts": 2, "num_key_value_heads": 2}, "qwen3": LLAMA_LIKE}
    model = configuration(model_type, intermediate_size=48, **changes.get(model_type, {}))
    assert_trained_on(gpu, train(short_corpus, model, size=None, steps=2), 2)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_sampled_softmax(gpu, wide_corpus, family):
    result = train(wide_corpus, family, steps=3)
    assert_trained_on(gpu, result, 3)
    assert result["kernels"] == [name for name in kernels_for(gpu, family) if name != FUSED_LOSS]
    train(wide_corpus, family, "cpu", steps=3, device="cpu", precision="fp32")
    found, expected = ([line["loss"] for line in metrics(run)] for run in ("run", "cpu"))
    assert found == pytest.approx(expected, rel=0.01)


def test_fp32(gpu, short_corpus):
    kernels = train(short_corpus, steps=2, precision="fp32")["kernels"]
    assert kernels == [EFFICIENT, FUSED_LOSS, *[TF32] * gpu.is_sm80_or_later, COMPILED]


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_resumed_run_is_an_unbroken_one_and_can_be_extended(
    gpu, short_corpus, family, monkeypatch
):
    monkeypatch.setattr(loop, "_SLOW_SAVE_SECONDS", 0)  # On Drive, saves go on in the background.
    run = partial(train, short_corpus, family, steps=4, checkpoint_every=1, dropout=0.1)
    run("unbroken")
    until(2, partial(run, "run"))
    run("run")
    assert (losses(), weights()) == (losses("unbroken"), weights("unbroken"))
    assert run("run", steps=9)["steps"] == len(metrics()) == 9


def test_a_run_moves_from_one_gpu_to_another_and_to_the_cpu(short_corpus):
    run = partial(train, short_corpus, steps=8, checkpoint_every=2)
    for card, step in ((stand_in_gpu.T4, 2), (stand_in_gpu.H100, 4), (stand_in_gpu.T4, 6)):
        with stand_in_gpu.watched(card) as gpu:
            until(step, run)
        assert gpu.steps >= 2
    assert run(device="cpu")["steps"] == len(metrics()) == 8


def test_a_branch(gpu, short_corpus):
    train(short_corpus, out="parent", steps=2)
    result = corpusmill.train(short_corpus, out="run", branch="parent", steps=2, quiet=True)
    assert_trained_on(gpu, result, 4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"init": True}),
        ("bert", {"init": True, "model": "longformer", "seq_len": 96}),
        ("gpt2", {"transfer": True}),
        ("bert", {"transfer": True}),
        ("bert", {"transfer": True, "model": "llama", "size": "2x96"}),
        *((family, {"init": True, "lora": 4}) for family in ("gpt2", "llama", "bert")),
    ],
    ids=str,
)
def test_starts_from_trained_weights(gpu, short_corpus, wordpiece, run_of, family, options):
    source, gpu.steps = run_of(family), 0
    options = {name: source if value is True else value for name, value in options.items()}
    corpus = prepare(records(60), wordpiece).path if "transfer" in options else short_corpus
    usual = {"steps": 3, "batch_size": 4, "seq_len": 48, "quiet": True}
    result = corpusmill.train(corpus, out="run", **usual | options)
    assert_trained_on(gpu, result, 3)
    assert FUSED_LOSS in result["kernels"]
    assert all(x.isfinite().all() for x in load_file("run/model/model.safetensors").values())


@pytest.mark.parametrize(("family", "lora"), [("gpt2", None), ("llama", 4)])
def test_dpo(gpu, bpe, run_of, family, lora):
    source, gpu.steps = run_of(family), 0
    options = {"init": source, "lora": lora, "steps": 3, "batch_size": 4, "quiet": True}
    assert_trained_on(gpu, corpusmill.train(prepare(PREFERENCES, bpe), out="run", **options), 3)
    assert metrics()[0]["loss"] == pytest.approx(math.log(2), abs=0.01)


@pytest.mark.parametrize("start", ["fresh", "transfer"])
def test_pretrain_with_a_budget(gpu, run_of, start):
    options = {"transfer": run_of("bert")} if start == "transfer" else {"vocab_size": 300}
    options |= {"seq_len": 48, "batch_size": 4, "workers": 1, "quiet": True}
    text = write_jsonl("test.jsonl", TEXTS[:4])
    pretrain = partial(corpusmill.pretrain, records(40), "bert", "run", text=text, **options)
    gpu.steps = 0
    pretrain(budget="1m", callback=lambda line: line["step"] < 3)
    result = pretrain(budget="1m", finish=True)
    assert_trained_on(gpu, result, result["steps"])
    assert Path("run/model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("family", "task"),
    [(family, "classify") for family in FAMILIES]
    + [("bert", "multilabel"), ("gpt2", "regress"), ("modernbert", "tag")],
)
def test_finetune_and_its_uses(gpu, run_of, family, task):
    source, gpu.steps = run_of(family), 0
    file, named = write_jsonl("a.jsonl", EXAMPLES[task]), task.replace("multilabel", "classify")
    corpusmill.finetune(source, file, named, "run", epochs=1, batch_size=8, quiet=True)
    assert gpu.steps == len(metrics()) > 1
    assert all("grad_norm" in line for line in metrics())
    found, expected = on_both(gpu, corpusmill.sample, "run", TEXTS[0])
    assert found.keys() == expected.keys()
    found, expected = on_both(gpu, corpusmill.eval, "run", test=file)
    assert found["models"][0]["test"][0].keys() == expected["models"][0]["test"][0].keys()


def test_more_labels_than_tokens_do_not_cost_half_precision(gpu, run_of):
    rows = [{"text": f"{n} is", "labels": [f"l{n % 30}", f"l{n % 7}"]} for n in range(90)]
    corpusmill.finetune(
        run_of("bert"), write_jsonl("a.jsonl", rows), out="run", epochs=1, quiet=True
    )
    assert Run("run").read_state().execution.precision == gpu.half


@pytest.mark.parametrize(("family", "rows"), [("bert", None), ("llama", 4)])
def test_an_embedder_and_search(gpu, run_of, family, rows):
    source, gpu.steps = run_of(family), 0
    write_pairs("pairs.csv", pairs(48))
    options = {"epochs": 1, "batch_size": 8, "micro_batch_size": rows, "quiet": True}
    corpusmill.finetune(source, "pairs.csv", "embed", "run", **options)
    assert gpu.steps == len(metrics()) > 1
    assert all("grad_norm" in line for line in metrics())
    on_both(gpu, corpusmill.eval, "run", test="pairs.csv")
    results = on_both(gpu, corpusmill.search, "run", write_jsonl("a.jsonl", TEXTS), "a class")
    found, expected = ([each["score"] for each in result["results"]] for result in results)
    assert found == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_eval_and_sample(gpu, run_of, family):
    run = run_of(family)
    files = {"text": write_jsonl("text.jsonl", TEXTS[:2])}
    files["pairs"] = write_jsonl("pairs.jsonl", [{"good": "It is.", "bad": "Is it it."}])
    results = on_both(gpu, corpusmill.eval, run, **files)
    results.append(corpusmill.eval(run, precision=gpu.half, quiet=True, **files))
    found, expected, in_half = (x["models"][0]["text"][0]["bits_per_byte"] for x in results)
    assert [found, in_half] == pytest.approx([expected, expected], rel=0.01)
    found, expected = on_both(gpu, corpusmill.sample, run, "The class", tokens=3, temperature=0)
    assert found["text"] == expected["text"]


def test_chat_and_a_table_of_samples(gpu, run_of):
    found, _ = on_both(gpu, corpusmill.chat, run_of("llama"), ["Hello", "Again"], tokens=3)
    assert len(found["messages"]) == 4
    prompts = write_jsonl("prompts.jsonl", [text[:20] for text in TEXTS[:3]])
    corpusmill.sample(run_of("gpt2"), input=prompts, out="out.jsonl", tokens=3, quiet=True)
    assert len(Path("out.jsonl").read_text().splitlines()) == 3


def test_export_of_a_stopped_and_of_a_finished_run(gpu, short_corpus):
    run = partial(train, short_corpus, "llama", steps=4, checkpoint_every=2)
    until(2, run)
    corpusmill.export("run", "hf", "early", quiet=True)
    run()
    corpusmill.export("run", "gguf", "model.gguf", quiet=True)
    assert {x.dtype for x in load_file("early/model.safetensors").values()} == {torch.float32}
    assert Path("model.gguf").read_bytes().startswith(b"GGUF")


def test_doctor(gpu, monkeypatch):
    monkeypatch.setattr(doctor, "_TIMED_SECONDS", 0.01)
    model = configuration("llama", vocab_size=300, hidden_size=32, num_attention_heads=2)
    result = corpusmill.doctor(model=model, seq_len=32, quiet=True)
    assert (result["device_name"], result["precision"]) == (gpu.card.name, gpu.half)
    assert result["kernels"] == kernels_for(gpu, "llama")
    assert not [check for check in result["checks"] if check["outcome"] in ("wrong", "failed")]


def test_the_stand_in_works_after_something_was_compiled_without_it():
    for _ in range(2):
        with stand_in_gpu.plugged_in(stand_in_gpu.T4):
            torch.accelerator.synchronize()
            assert torch.ones(2, device="cuda").sum().item() == 2
        with torch._subclasses.FakeTensorMode():
            torch.ones(2)
