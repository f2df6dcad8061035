"""Real processes over gloo give the run of one process, however they share it."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import ranks
import torch
import transformers
from ranks import Job, configuration, exact, until
from safetensors.torch import load_file
from support import flip_a_byte, prepare, refusal, write_jsonl
from training import FAMILIES, checkpoints, metrics, weights

import corpusmill
from corpusmill._model.building import fresh_model
from corpusmill._model.configs import load_config
from corpusmill._parallel.sharded_init import init_sharded_weights, meta_model
from corpusmill._parallel.shards import ShardSpec, move_model

STRATEGIES = ["ddp", "fsdp", "tensor"]
SPLIT = ["gpt2", "llama", "bert", "roberta"]


def stored(run):
    files = Path(run).glob("model/*.safetensors")
    return {name: tensor for path in files for name, tensor in load_file(path).items()}


def assert_same_run(run, expected):
    for name in ("step", "loss", "val_loss"):
        found, wanted = ([x[name] for x in metrics(r) if name in x] for r in (run, expected))
        assert wanted
        assert found == pytest.approx(wanted, abs=1e-4), (run, name)
    found, wanted = ([line["grad_norm"] for line in metrics(r)] for r in (run, expected))
    assert found == pytest.approx(wanted, rel=1e-3), run
    torch.testing.assert_close(stored(run), stored(expected), rtol=0, atol=1e-4)


@pytest.mark.ranks
@pytest.mark.parametrize("family", FAMILIES)
def test_every_strategy_gives_the_losses_and_the_model_of_one_process(odd, family):
    changes = {"num_key_value_heads": 2, "attention_bias": True} if family == "llama" else {}
    changes |= {"num_hidden_layers": 2} if family == "gpt2" else {}
    run = partial(exact, odd, configuration(family, **changes))
    strategies = STRATEGIES if family in SPLIT else STRATEGIES[:2]
    with Job(*(partial(run, name, parallel=name) for name in strategies)) as job:
        alone = run("alone")
        results = job.results()
    for name, (first, second) in zip(strategies, results, strict=True):
        assert_same_run(name, "alone")
        assert first == second
        assert (first["parallel"], first["ranks"]) == (name, 2)
        assert first["parameters"] == alone["parameters"]
        for file in Path("alone/model").glob("*.json"):
            assert Path(name, "model", file.name).read_text() == file.read_text()


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_weights_drawn_a_matrix_at_a_time_are_those_of_the_whole_model(family, is_tied):
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 30)
    path = configuration(
        family, num_hidden_layers=2, vocab_size=41, tie_word_embeddings=is_tied, **ids
    )
    whole = fresh_model(load_config(path, "--model"), 7)
    part = meta_model(load_config(path, "--model"))
    for parameter in part.parameters():
        parameter.shard_spec = ShardSpec.even(parameter.shape, 0, 1, 2)
    move_model(part, torch.device("cpu"))
    init_sharded_weights(part, 7)
    assert dict(part.named_parameters()).keys() == dict(whole.named_parameters()).keys()
    for name, parameter in part.named_parameters():
        assert torch.equal(parameter, parameter.shard_spec.extract(whole.get_parameter(name))), name
    torch.testing.assert_close(dict(part.named_buffers()), dict(whole.named_buffers()))


@pytest.mark.kills
def test_a_run_moves_between_numbers_of_ranks_and_strategies(odd):
    run = partial(exact, odd, configuration("gpt2"), checkpoint_every=3)
    run("alone")

    def each(step, *strategies):
        pairs = zip(STRATEGIES, strategies, strict=True)
        return [partial(until, step, partial(run, out, parallel=now)) for out, now in pairs]

    Job(*each(3, *STRATEGIES)).results()
    for out in STRATEGIES:
        assert corpusmill.sample(out, "The", tokens=2, quiet=True)["step"] == 3
        until(6, partial(run, out))
    Job(*each(9, *STRATEGIES), *each(12, "tensor", "tensor", "fsdp")).results()
    pairs = zip(STRATEGIES, ("ddp", "fsdp", "tensor"), strict=True)
    before = {out: metrics(out) for out in STRATEGIES}
    Job(*(partial(run, out, parallel=now) for out, now in pairs), ranks=3).results()
    for out in STRATEGIES:
        assert metrics(out)[:12] == before[out]  # Equal speeds show that none was done again.
        assert_same_run(out, "alone")
    shards = {int(f.name[-2:]): len(list(f.glob("shard-*"))) for f in checkpoints("tensor")}
    assert shards == {10: 2, 15: 3, 18: 3, 20: 3}  # The decay began after step 10.


@pytest.mark.kills
def test_three_ranks_resume_bit_for_bit_with_dropout_and_recomputing(odd):
    run = partial(exact, odd, configuration("bert"), steps=6, checkpoint_every=3, dropout=0.1)
    calls = []
    for name in STRATEGIES:
        broken = partial(run, f"{name}-broken", parallel=name)
        calls += [partial(run, name, parallel=name), partial(until, 4, broken), broken]
        calls += [partial(run, f"{name}-tight", parallel=name, device_memory=1)]
    results = Job(*calls, ranks=3).results()
    assert all(result[0]["recompute"] for result in results[3::4])
    for name in STRATEGIES:
        assert weights(f"{name}-broken") == weights(name)
        assert [x["loss"] for x in metrics(f"{name}-tight")] == pytest.approx(
            [x["loss"] for x in metrics(name)], abs=1e-5
        )


@pytest.mark.ranks
def test_a_rank_holds_half_of_a_split_model_and_never_all_of_it(odd):
    wide = configuration("gpt2", hidden_size=192, num_hidden_layers=24, n_inner=768)
    run = partial(exact, odd, steps=1, batch_size=2, seq_len=8, validation_fraction=0)
    size = 4 * run(wide, "first")["parameters"]
    half = transformers.AutoModelForCausalLM.from_pretrained("first/model", dtype=torch.bfloat16)
    shutil.copytree("first/model", "half")
    half.save_pretrained("half")
    small = configuration("gpt2", "small")
    calls = [partial(run, small, f"warm-{name}", parallel=name) for name in STRATEGIES[1:]]
    for name, model, init in (("fsdp", wide, None), ("tensor", None, "half")):
        call = partial(run, model, name, parallel=name, init=init)
        call = partial(ranks.patched, call, "corpusmill._run.saved_model.FILE_SIZE", size // 3)
        calls.append(partial(ranks.weighed, call))
    results = Job(*calls).results()[2:]
    # Muon keeps one moment for each weight, and AdamW, which --init uses, keeps two.
    for result, moments in zip(results, (1, 2), strict=True):
        for found in result:
            assert 0.49 * size < found["weights"] < 0.52 * size
            assert 0.49 * size < found["moments"] / moments < 0.52 * size
            assert 0.4 * size < found["ready"] < 0.75 * size
    assert len(list(Path("fsdp/model").glob("model-*-of-00004.safetensors"))) == 4
    loaded, loading = transformers.AutoModelForCausalLM.from_pretrained(
        "fsdp/model", output_loading_info=True
    )
    assert not any(loading.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert torch.equal(loaded.lm_head.weight, stored("fsdp")["transformer.wte.weight"])


@pytest.mark.ranks
def test_init_is_taken_in_parts_also_where_the_model_grows(corpus_path, odd):
    exact(corpus_path, configuration("roberta"), "first", steps=3)
    run = partial(exact, odd, None, init="first", steps=3, seq_len=48)
    again = partial(exact, odd, None, "again", init="tensor", steps=1, parallel="fsdp")
    with Job(*(partial(run, name, parallel=name) for name in STRATEGIES), again) as job:
        run("alone")
        job.results()
    for name in STRATEGIES:
        assert_same_run(name, "alone")
    torch.testing.assert_close(stored("again"), stored("alone"), rtol=0, atol=1e-3)


@pytest.mark.ranks
def test_a_rank_without_targets_or_rows_to_validate_on(bpe):
    few = prepare(write_jsonl("few.jsonl", [f"The class {n} is" for n in range(30)]), bpe)
    held_out = few.rows(seq_len=32, objective="mlm", split="validation", validation_fraction=0.05)
    assert len(held_out) == 1
    run = partial(exact, few.path, configuration("bert"), steps=3)
    ranks.without_targets(partial(run, "alone"))
    calls = (partial(ranks.without_targets, partial(run, n, parallel=n)) for n in STRATEGIES)
    Job(*calls).results()
    for name in STRATEGIES:
        assert_same_run(name, "alone")


@pytest.mark.ranks
def test_what_one_rank_meets_all_act_on(odd):
    run = partial(exact, odd, configuration("llama"), steps=4)
    half = partial(run, precision="fp16", steps=3, batch_size=2, seq_len=32, validation_fraction=0)
    tight, *scales, timed, hurried, dry = Job(
        partial(ranks.short_of_memory, partial(run, "tight", parallel="ddp")),
        *(partial(ranks.overflowing, partial(half, n, parallel=n)) for n in STRATEGIES),
        partial(
            ranks.by_rank,
            partial(run, "timed", parallel="fsdp"),
            partial(run, "timed", parallel="fsdp", checkpoint_every="0s"),
        ),
        partial(
            ranks.by_rank,
            partial(run, "hurried", parallel="tensor"),
            partial(run, "hurried", parallel="tensor", time_limit="0s"),
        ),
        partial(run, "dry", parallel="fsdp", dry_run=True, precision="bf16"),
    ).results()
    run("alone")
    assert [result["micro_batch_size"] for result in tight] == [1, 1]
    assert_same_run("tight", "alone")
    assert scales == [([65536, 32768, 32768],) * 2] * 3
    assert [result["status"] for result in timed + hurried] == ["finished"] * 2 + ["stopped"] * 2
    assert len(checkpoints("timed")) == 3
    assert dry[0]["seconds"] > 0
    assert not Path("dry").exists()


@pytest.mark.ranks
def test_a_damaged_shard_or_a_failed_save_costs_one_checkpoint(odd):
    run = partial(exact, odd, configuration("gpt2"), steps=12, checkpoint_every=2, parallel="fsdp")
    *_, full = Job(
        partial(run, "unbroken"),
        partial(until, 6, partial(run, "run")),
        partial(ranks.on_a_full_disk, partial(run, "run")),
    ).results()
    assert full[0] == full[1]
    assert "On rank 1" in full[0]
    assert "No space left" in full[0]
    oldest, older, newest = checkpoints()
    assert newest.name == "step-00000006"
    flip_a_byte(next(newest.glob("shard-00001-*")))
    shutil.copy(next(oldest.glob("shard-00001-*")), next(older.glob("shard-00001-*")))
    (job := Job(partial(run, "run"))).results()
    assert job.said(0).count("That checkpoint is damaged") == 2
    assert "belongs to another save" in job.said(0)
    assert not job.said(1)
    assert weights() == weights("unbroken")


@pytest.mark.ranks
def test_machines_with_a_folder_each_save_and_go_on_once_they_have_all_files(odd):
    run = partial(
        exact, odd, configuration("gpt2"), steps=12, checkpoint_every=1, parallel="tensor"
    )
    job = Job(
        partial(run, "unbroken"),
        partial(until, 5, partial(run, "run")),
        partial(refusal, run, "run"),
        machines=["a", "b"],
    )
    assert all("Every machine needs the files" in message for message in job.results()[-1])
    assert "rank 1 does not see the files of run" in job.said(0)
    first, second = ({p.relative_to(m) for p in Path(m, "run").rglob("*.*")} for m in "ab")
    assert not first & second
    assert len(second) == 3  # These are its shards of the three checkpoints.
    shutil.copytree("a/run", "b/run", dirs_exist_ok=True)
    shutil.copytree("b/run", "a/run", dirs_exist_ok=True)
    Job(partial(run, "run"), machines=["a", "b"]).results()
    assert weights("a/run") == weights("a/unbroken")


@pytest.mark.ranks
def test_what_cannot_be_shared_is_refused_on_every_rank(odd):
    run = partial(exact, odd, out="run")
    gpt2, unknown = configuration("gpt2"), configuration("starcoder2", num_key_value_heads=2)
    cases = {
        "can split gpt2, llama, bert, roberta, and this model is a longformer": partial(
            run, configuration("longformer"), parallel="tensor"
        ),
        "3 attention heads do not divide among 2 ranks": partial(
            run, configuration("bert", num_attention_heads=3), parallel="tensor"
        ),
        "3 key and value heads do not divide": partial(
            run, configuration("llama", num_key_value_heads=3), parallel="tensor"
        ),
        "this one is a starcoder2. Use --parallel ddp": partial(run, unknown, parallel="fsdp"),
        "a step has 1 row for 2 ranks": partial(run, gpt2, parallel="ddp", batch_size=1),
        "The ranks differ in --steps: rank 0 has 20, and rank 1 has 9": partial(
            ranks.by_rank, *(partial(run, gpt2, parallel="ddp", steps=n) for n in (20, 9))
        ),
        "On rank 1": partial(
            ranks.by_rank, *(partial(exact, c, gpt2, "run", parallel="ddp") for c in (odd, "gone"))
        ),
    }
    devices = {"cuda": "needs a GPU of its own", "xla": "--device cannot be xla with --parallel"}
    if torch.cuda.device_count() > 1:
        del devices["cuda"]
    cases |= {why: partial(run, gpt2, parallel="ddp", device=name) for name, why in devices.items()}
    *refused, other = Job(
        *(partial(refusal, call) for call in cases.values()),
        partial(exact, odd, unknown, "unknown", parallel="ddp", steps=1),
    ).results()
    for expected, messages in zip(cases, refused, strict=True):
        assert all(expected in message for message in messages), messages
    assert not checkpoints()
    assert other[0]["status"] == "finished"


def test_the_option_and_the_launch_must_agree(odd, monkeypatch, capsys):
    run = partial(exact, odd, configuration("gpt2"), "run", steps=1)
    assert "torchrun --nproc-per-node N" in refusal(run, parallel="fsdp")
    assert "--rank-timeout cannot be" in refusal(run, rank_timeout="0s")
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "This is one of 2 processes" in refusal(run)
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert run(parallel="tensor", quiet=False)["parallel"] is None
    assert "--parallel tensor has nothing to share" in capsys.readouterr().err
    assert json.loads(Path("run/corpusmill-run.json").read_text())["choices"]["ranks"] == 1
