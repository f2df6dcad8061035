"""--lora and --objective dpo."""

import importlib.util
import json
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from forks import in_a_process
from ranks import Job, exact, until
from safetensors.torch import load_file
from support import prepare, refusal, sentences, wait_for
from training import checkpoints, losses, metrics, steps_logged, weights

import corpusmill
from corpusmill._base.console import Console
from corpusmill._model import lora
from corpusmill._model.kernels import attention, switching
from corpusmill._run.adapting import adapted_model
from corpusmill._run.corpora import Corpora
from corpusmill._run.data import BatchLoader
from corpusmill._run.folder import Run
from corpusmill._run.pretrained import load_to_adapt, open_pretrained
from corpusmill._train.autotune.autotuner import Autotuner
from corpusmill._train.dpo import DpoLoss
from corpusmill._view.run import RunView

PAIRS = [
    {"prompt": prompt[:40], "chosen": f" the class{' of it' * n}", "rejected": f" no {n} name"}
    for prompt in sentences(60)
    for n in range(3)
]
IDS = torch.arange(5, 45)[None]


def adapt(corpus, init, out="run", **options):
    usual = {"batch_size": 6, "precision": "fp32", "quiet": True}
    return corpusmill.train(corpus, out=out, init=init, **usual | options)


@pytest.fixture
def pairs(bpe):
    return prepare(PAIRS, bpe, "pairs").path


def load(folder, family="gpt2"):
    is_causal = family in ("gpt2", "llama")
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM
    return auto.from_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "precision"), [("gpt2", "fp32"), ("llama", "bf16"), ("bert", "fp32")]
)
def test_the_merged_model_is_the_base_with_its_adapter(corpus_path, run_of, family, precision):
    base = run_of(family) / "model"
    adapt(corpus_path, base, lora=4, steps=3, precision=precision, validation_fraction=0)
    merged, before = load("run/model", family)(IDS).logits, load(base, family)(IDS).logits
    unmerged = peft.PeftModel.from_pretrained(load(base, family), "run/adapter")(IDS).logits
    assert (merged - unmerged).abs().max() < 1e-4 < 1e-2 < (merged - before).abs().max()

    adapter = sum(t.nbytes for t in load_file("run/adapter/adapter_model.safetensors").values())
    assert 3 * adapter < (checkpoints()[-1] / "state.bin").stat().st_size < 3 * adapter + 50_000
    from_checkpoint = open_pretrained(str(checkpoints()[-1])).load(Console(quiet=True)).model
    assert torch.equal(from_checkpoint(IDS).logits, merged)
    assert str(base.parent) not in Path("run/adapter/adapter_config.json").read_text()


@pytest.mark.parametrize("refuses", [False, True])
def test_colabs_old_torchao_is_passed_over_in_silence(
    short_corpus, run_of, refuses, monkeypatch, recwarn, request
):
    """peft 0.19 to 0.21 raise where later ones warn. `make test-colab` has the real two."""
    Path("site/torchao-0.10.0.dist-info").mkdir(parents=True)
    Path("site/torchao-0.10.0.dist-info/METADATA").write_text("Name: torchao\nVersion: 0.10.0\n")
    Path("site/torchao.py").touch()
    monkeypatch.syspath_prepend(Path("site").absolute())
    if refuses:
        warnings = mock.Mock(**{"warn.side_effect": ImportError})
        monkeypatch.setattr(peft.import_utils, "warnings", warnings, raising=False)
    peft.import_utils.is_torchao_available.cache_clear()
    request.addfinalizer(peft.import_utils.is_torchao_available.cache_clear)
    assert adapt(short_corpus, run_of("llama"), lora=2, steps=1)["status"] == "finished"
    assert not [warning for warning in recwarn if "torchao" in str(warning.message)]
    assert importlib.util.find_spec("torchao")


def test_new_tokens_get_trained_embeddings(run_of, bpe):
    chats = [{"prompt": text[:20], "completion": "Yes."} for text in sentences(30)]
    adapt(prepare(chats, bpe, chat_template="chatml"), run_of("llama"), lora=2, steps=3)
    *_, first_marker, second_marker = load("run/model").get_input_embeddings().weight
    assert not torch.allclose(first_marker, second_marker, atol=1e-5)


def test_kernels_are_checked_on_adapters_and_leave_them_as_they_were(
    corpus_path, run_of, monkeypatch
):
    trained = run_of("llama")  # If this is the first test to ask for it, it is trained now.
    monkeypatch.setattr(Autotuner, "has_trials", lambda self: True)
    tried = (attention.PIECEWISE, switching.FUSED_LOSS)
    monkeypatch.setattr(Autotuner, "_why_not", lambda _, name, __: "" if name in tried else "no")
    verdicts = []
    monkeypatch.setattr(
        "corpusmill._train.autotune.build.tell", lambda c, _: verdicts.extend(c.verdicts)
    )
    adapt(corpus_path, trained, lora=2, steps=1)
    outcomes = [verdict.outcome for verdict in verdicts if verdict.name in tried]
    assert [outcome.removeprefix("no ") for outcome in outcomes] == ["quicker"] * 2
    adapt(corpus_path, trained, "plain", steps=1, kernels="reference")
    assert losses()[0][1] == pytest.approx(losses("plain")[0][1], abs=1e-5)


def test_frozen_matrices_are_built_in_half_precision(corpus_path, run_of):
    adapt(corpus_path, run_of("llama"), lora=2, steps=1)
    recipe = Run("run").read_state().recipe
    model = adapted_model(recipe, load_to_adapt(recipe), torch.device("cpu"), torch.bfloat16)
    half = {name for name, p in model.named_parameters() if p.dtype == torch.bfloat16}
    assert len(half) == 14
    assert all(name.endswith("base_layer.weight") for name in half)
    assert lora.count_in_adapters(model) == sum(
        p.numel() for p in model.parameters() if p.requires_grad
    )


@pytest.mark.parametrize("options", [{"lora": 2}, {}])
def test_a_changed_init_is_refused_where_it_is_needed_again(pairs, run_of, options):
    base = shutil.copytree(run_of("gpt2") / "model", "base")
    adapt(pairs, base, steps=2, **options)
    model = load(base)
    model.transformer.wpe.weight.data[0, 0] += 1
    model.save_pretrained("other")
    shutil.copy("other/model.safetensors", base)
    assert "have changed since this run began" in refusal(adapt, pairs, base, steps=4)


def test_what_they_cannot_go_with(pairs, corpus_path, run_of):
    init = run_of("gpt2")
    assert "Name one with --init" in refusal(exact, corpus_path, "gpt2", "run", lora=2)
    assert "no preference pairs" in refusal(adapt, corpus_path, init, objective="dpo")
    assert "--beta is for" in refusal(adapt, corpus_path, init, beta=0.2)
    assert "--budget is not for" in refusal(adapt, pairs, init, budget="1h")
    adapt(pairs, init, lora=2, steps=1)
    assert "began with --lora 2" in refusal(adapt, pairs, init, lora=4)
    assert "began with --beta 0.1" in refusal(adapt, pairs, init, beta=0.2)
    assert "held out preference pairs" in refusal(corpusmill.eval, "run")


def test_dpo_learns_the_preference_on_prompts_that_it_has_not_seen(pairs, run_of):
    result = adapt(pairs, run_of("llama"))
    first = metrics()[0]
    assert (first["initial_val_accuracy"], first["initial_val_margin"]) == (0.5, 0)
    assert first["loss"] == pytest.approx(0.693147)
    assert result["val_accuracy"] == 1
    assert result["val_margin"] > 0.05

    corpus = corpusmill.open(pairs)
    split = {"validation_fraction": 0.1, "split_by": "prompt"}
    trained, held_out = (
        [r["chosen_input_ids"][: (r["chosen_labels"] >= 0).argmax()].tobytes() for r in rows]
        for rows in (corpus.rows(48, split=name, **split) for name in ("train", "validation"))
    )
    assert held_out
    assert not set(trained) & set(held_out)
    assert result["steps"] == len(trained) // 6 + (len(trained) % 6 > 0)
    assert len(RunView(Path("run"), ()).rows._mixture.parts[0]) == len(trained)


@pytest.mark.medium
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_dpos_loss_and_gradient_are_trls(pairs, run_of, family, monkeypatch):
    import datasets
    import trl

    monkeypatch.setattr("corpusmill._model.forward._CPU_SLICE", 16)
    base = run_of(family) / "model"
    adapt(pairs, base, steps=3, lr=1e-3, validation_fraction=0)
    recipe, policy = Run("run").read_state().recipe, load("run/model")
    rows = BatchLoader(recipe, Corpora.open(pairs).members, range(6)).batch(2)
    objective = DpoLoss(recipe.objective, recipe.data)
    lines = map(json.loads, Path("run/references.jsonl").read_text().splitlines())
    objective.references = {key: x for line in lines for key, x in line["pairs"].items()}
    ours = objective.loss(policy, next(objective.make_inputs(rows)))["loss"] / 6
    gradients = torch.autograd.grad(ours, list(policy.parameters()))

    trainer = trl.DPOTrainer(
        policy,
        load(base),
        trl.DPOConfig("trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(PAIRS[:1]),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
    )
    examples = []
    for n in range(6):
        start = int((rows["chosen_labels"][n] >= 0).int().argmax())
        answers = {side: rows[f"{side}_labels"][n] for side in ("chosen", "rejected")}
        answers = {f"{side}_ids": ids[ids >= 0].tolist() for side, ids in answers.items()}
        examples.append({"prompt_ids": rows["chosen_input_ids"][n, :start].tolist()} | answers)
    theirs = trainer.compute_loss(policy, trainer.data_collator(examples))
    assert abs(ours.item() - 0.693) > 0.02
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    for a, b in zip(gradients, torch.autograd.grad(theirs, list(policy.parameters())), strict=True):
        assert (a - b).norm() <= 1e-4 * b.norm() + 1e-6


@pytest.mark.medium
@pytest.mark.parametrize(
    ("data", "options"), [("text", {"lora": 2}), ("pairs", {}), ("pairs", {"lora": 2})]
)
def test_a_killed_run_ends_with_an_unbroken_ones_weights(pairs, corpus_path, run_of, data, options):
    corpus = pairs if data == "pairs" else corpus_path
    run = partial(exact, corpus, None, init=run_of("llama"), steps=30, batch_size=6, **options)
    run = partial(run, checkpoint_every=4, micro_batch_size=4)
    run("unbroken")
    references = Path("run/references.jsonl")
    moments = [lambda: references.exists() and references.stat().st_size] * (data == "pairs")
    for is_time in (*moments, lambda: steps_logged() > 9):
        process = in_a_process(run, "run")
        assert wait_for(is_time, process.is_alive)
        process.kill()
        process.join()
    run("run")
    assert (weights(), losses()) == (weights("unbroken"), losses("unbroken"))


@pytest.mark.ranks
@pytest.mark.parametrize(("data", "options"), [("text", {"lora": 2}), ("pairs", {})])
def test_accumulation_and_ddp_give_one_passs_losses(pairs, corpus_path, run_of, data, options):
    corpus = pairs if data == "pairs" else corpus_path
    run = partial(exact, corpus, None, init=run_of("llama"), steps=6, batch_size=5, **options)
    run("whole")
    run("parts", micro_batch_size=2)
    ddp = partial(run, parallel="ddp", micro_batch_size=2)
    fsdp = partial(refusal, run, "no", parallel="fsdp")
    with Job(
        partial(ddp, "ddp"), partial(until, 3, partial(ddp, "run")), partial(ddp, "run"), fsdp
    ) as job:
        assert "Use ddp" in job.results()[-1][0]
    assert weights() == weights("ddp")
    for name in ("parts", "ddp"):
        assert [x[1] for x in losses(name)] == pytest.approx([x[1] for x in losses("whole")], 1e-4)
