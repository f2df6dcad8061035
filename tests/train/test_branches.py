"""--branch: a new run from another's checkpoint."""

import shutil
from functools import partial

import pytest
from ranks import Job, configuration, exact, until
from support import files_in, flip_a_byte, prepare, prose, refusal, sentences, write_jsonl
from training import checkpoints, losses, metrics, weights

import corpusmill
from corpusmill._run.folder import Run
from corpusmill._train.step import Trainer


def branch(corpus, source, out="branch", **options):
    """It has its parent's precision, which a processor with bf16 would not choose."""
    return corpusmill.train(
        corpus, out=out, branch=source, micro_batch_size=2, precision="fp32", quiet=True, **options
    )


@pytest.fixture
def parent(corpus_path):
    """Its decay starts after step 10, whose checkpoint it keeps."""
    exact(corpus_path, configuration("gpt2"), "parent", warmup_steps=4)


@pytest.mark.parametrize(("recipe", "step"), [("tuned", 10), ("classic", 16)])
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_branch_that_changes_nothing_ends_as_its_parent(short_corpus, family, recipe, step):
    exact(short_corpus, configuration(family), "parent", recipe=recipe, dropout=0.1)
    before = files_in("parent")
    call = partial(branch, short_corpus, f"parent@{step}", checkpoint_every=1)
    until(2, call)
    assert files_in("parent") == before
    shutil.rmtree("parent/checkpoints")
    assert call()["steps"] == 20 - step
    assert weights("branch") == weights("parent")
    assert [line[1:] for line in losses("branch")] == [line[1:] for line in losses("parent")[step:]]


def test_so_does_one_whose_softmax_is_sampled(wide_corpus):
    exact(wide_corpus, configuration("gpt2"), "parent", steps=8)
    branch(wide_corpus, "parent@4")
    assert Run("branch").read_state().recipe.objective.sampled_logits
    assert weights("branch") == weights("parent")


def test_the_regularization_for_many_passes_stays_with_its_text(bpe, short_corpus):
    few = prepare(write_jsonl("few.jsonl", sentences(20)), bpe, "few")
    exact(few, "gpt2", "parent", size="2x64", steps=None, epochs=20, dropout=None)

    def chosen(run):
        recipe = Run(run).read_state().recipe
        dropout = recipe.model.config["resid_pdrop"]
        return dropout, recipe.optimizer.weight_decay, recipe.data.useful_passes

    branch(few, "parent", "same", steps=1)
    branch(short_corpus, "parent", "other", steps=1)
    branch(short_corpus, "parent", "given", steps=1, weight_decay=0.5)
    assert chosen("same") == chosen("parent") == (0.1, 3, 20)
    assert (chosen("other"), chosen("given")) == ((0, 0.1, 4), (0, 0.5, 4))


def test_a_lower_rate_holds_at_once_and_a_decayed_checkpoint_warms_up_again(parent, corpus_path):
    branch(corpus_path, "parent/checkpoints/step-00000010", steps=30, lr=1e-4)
    assert [line["lr"] for line in metrics("branch")[:10]] == [1e-4] * 10
    branch(corpus_path, "parent", "again", steps=10, lr=4e-4)
    assert [line["lr"] for line in metrics("again")[:4]] == pytest.approx([1e-4, 2e-4, 3e-4, 4e-4])
    assert metrics("again")[0]["initial_val_loss"] == pytest.approx(
        metrics("parent")[-1]["val_loss"]
    )


def test_under_another_mixture_no_row_comes_again(corpus_path, bpe, monkeypatch):
    seen, real = [], Trainer.step

    def step(self, batch, *rest):
        seen.extend(tuple(row) for row in batch["input_ids"].tolist())
        return real(self, batch, *rest)

    monkeypatch.setattr(Trainer, "step", step)
    other = prepare(write_jsonl("other.jsonl", [text.upper() for text in prose()[:40]]), bpe).path
    exact({corpus_path: 1, other: 3}, configuration("gpt2"), "parent", steps=10)
    branch({other: 1, corpus_path: 1}, "parent", steps=10)
    branch(other, "branch", "third", steps=5)
    assert len(seen) == len(set(seen)) == 25 * 5
    assert [entry.weight for entry in Run("branch").read_state().recipe.data.corpora] == [0.5, 0.5]


def test_a_rotary_model_takes_longer_rows_at_the_same_tokens_a_step(corpus_path):
    exact(corpus_path, configuration("llama"), "parent", batch_size=4, steps=4)
    result = branch(corpus_path, "parent", seq_len=64, steps=3)
    assert result["tokens"] == 3 * 4 * 32
    assert Run("branch").read_state().recipe.model.config["max_position_embeddings"] == 64


def test_what_a_branch_cannot_do_is_refused(parent, corpus_path, wordpiece):
    for source, options, message in (
        ("parent@7", {}, "no checkpoint of step 7. It has kept: 10, 20."),
        ("parent/model", {}, "goes under --init"),
        ("parent", {"model": "bert"}, "a branch cannot have --model bert"),
        ("parent", {"recipe": "classic"}, "a branch cannot have --recipe classic"),
        ("parent", {"init": "parent"}, "a branch cannot have --init"),
        ("parent", {"seq_len": 64}, "knows 40 positions"),
        ("parent", {"out": "parent"}, "began with no --branch"),
    ):
        assert message in refusal(branch, corpus_path, source, **options)
    other = prepare(write_jsonl("other.jsonl", prose()[:3]), wordpiece).path
    assert "another tokenizer" in refusal(branch, other, "parent")
    flip_a_byte(checkpoints("parent")[-1] / "state.bin", at=5000)
    assert "as --branch RUN@STEP" in refusal(branch, corpus_path, "parent@20")


def test_pretrain_takes_the_parents_tokenizer(parent):
    file = write_jsonl("new.jsonl", prose()[:9])
    result = corpusmill.pretrain(file, out="branch", branch="parent@10", quiet=True)
    assert (result["status"], result["step"]) == ("finished", 10)


@pytest.mark.medium
def test_ranks_branch_from_one_process(parent, corpus_path):
    options = {"branch": "parent@10", "micro_batch_size": 2, "precision": "fp32", "quiet": True}
    call = partial(corpusmill.train, corpus_path, **options)
    results = Job(*(partial(call, out=s, parallel=s) for s in ("fsdp", "tensor"))).results()
    for first, _ in results:
        assert first["val_loss"] == pytest.approx(metrics("parent")[-1]["val_loss"], abs=1e-4)
