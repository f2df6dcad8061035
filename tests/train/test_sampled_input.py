"""`pretrain` prepares only as much of a large input as its run can use, and more when needed."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from forks import in_a_process
from kills import until_change
from support import chunks_in, prepare, refusal, sentences, settle, texts_of, write_jsonl
from training import losses, metrics, train, weights
from training import pretrain_on_a_sample as pretrain

import corpusmill
from corpusmill._prepare.worker import ChunkBuilder
from corpusmill._pretrain import sample_plan
from corpusmill._run.checkpoints import Checkpoints
from corpusmill._run.data import BatchLoader
from corpusmill._run.folder import Run
from corpusmill._store.prune import prune
from corpusmill._store.settings import PruneSettings
from corpusmill._train import budget, callbacks
from corpusmill._view.run import RunView
from corpusmill._view.server import Query

pytestmark = pytest.mark.medium

TEXTS = sentences(3000)


@pytest.fixture(autouse=True)
def _input(bpe):
    shutil.copytree(bpe, "tokenizer")
    write_jsonl("text/a.jsonl", TEXTS[:1000])
    write_jsonl("text/b.jsonl", TEXTS[1000:])
    settle()


@pytest.fixture
def tokenized(monkeypatch):
    """The number of records in each chunk that is made."""
    made, make = [], ChunkBuilder.make

    def count(self, task, *arguments):
        made.append(sum(len(message.rows()) for message in task.messages))
        return make(self, task, *arguments)

    monkeypatch.setattr(ChunkBuilder, "make", count)
    return made


def state_of(run="run"):
    return Run(run).read_state()


def loader_of(run="run"):
    state = state_of(run)
    corpora, rows = Run(run).open_versions(state), range(state.recipe.data.batch_size)
    return BatchLoader(state.recipe, corpora, rows, state.additions)


def rows_of(run="run"):
    loader = loader_of(run)
    batches = map(loader.batch, range(1, state_of(run).steps + 1))
    return [tuple(row) for batch in batches for row in batch["input_ids"].tolist()]


def digests_of(rows):
    """Those of the documents in a split."""
    groups = (
        part.source.layout.subset.in_split(table, part.documents)
        for part in rows.parts
        for table in part.documents.tables(1000)
    )
    return [digest for table in groups for digest in table.digests.tolist()]


def test_a_short_run_takes_a_share_and_says_so(capfd):
    result = pretrain(8000, quiet=False)
    corpus, (share, unsampled) = corpusmill.open("run/corpus"), result["sample"].values()
    assert 1.2 * 8000 < sum(map(len, corpus)) < 2 * 8000
    assert len(corpus) + unsampled == 3000
    said = f"an even {100 * share:.3g}% of the input, without {unsampled:,} records more"
    assert said in capfd.readouterr().err
    assert said in Path("run/model/README.md").read_text()
    assert corpusmill.show("run/corpus")["sample"] == result["sample"]
    assert train("run/corpus", out="other", steps=1)["sample"] == result["sample"]

    Path("text").rename("moved")
    Path("moved/a.jsonl").rename("moved/0.jsonl")
    pretrain(8000, out="again", inputs="moved", chunk_size="1MB")
    assert weights("again") == weights()
    pretrain(8000, out="seed", inputs="moved", seed=1, dry_run=True)
    assert texts_of(corpusmill.open("seed/corpus")) != texts_of(corpus)


def test_a_short_run_trains_its_tokenizer_on_less_and_keeps_that_when_it_is_made_longer(tokenized):
    for tokens in (4000, 200_000):
        pretrain(tokens, tokenizer=None, vocab_size=300, time_limit="0s")
        assert state_of().source_options["sample_size"] == "100MB"
    assert sum(tokenized) == 3000
    pretrain(200_000, out="long", tokenizer=None, vocab_size=300, time_limit="0s")
    assert "sample_size" not in state_of("long").source_options


@pytest.mark.parametrize("how", ["long", "steps", "small", "keep"])
def test_other_runs_have_the_corpus_of_prepare(how):
    options = {
        "steps": {"steps": 2},
        "small": {"least_input": sample_plan.LEAST_INPUT},
        "keep": {"like": "text/a.jsonl", "keep": "50k"},
    }.get(how, {})
    tokens = {"long": 120_000, "steps": None}.get(how, 8000)
    assert "sample" not in pretrain(tokens, time_limit="0s", **options)
    prepare("text", "tokenizer", chunk_size="10kB")
    assert Path("run/corpus/manifest.json").read_text() == Path("corpus/manifest.json").read_text()


@pytest.mark.parametrize("by", ["curation", "a filter", "a curation that keeps none at first"])
def test_more_is_taken_where_little_is_left(by, tokenized):
    options, tokens = {"min_tokens": 80}, 4000
    if by == "curation":
        options = {"where": lambda document: document.text.split()[0].endswith("7")}
    elif by != "a filter":
        options, tokens = {"where": lambda document: len(document.text.split()[0]) < 3}, 100
    pretrain(tokens, **options)
    assert state_of().sample.shares[1:]
    assert not state_of().additions
    assert len(loader_of().rows) >= 1.1 * state_of().steps * 20
    assert sum(tokenized) == len(corpusmill.open("run/corpus"))


@pytest.mark.parametrize("curates", [False, True])
def test_a_longer_run_takes_new_text_and_keeps_its_validation(curates, tokenized):
    options = {}
    if curates:
        write_jsonl("text/c.jsonl", [{"text": text, "id": 1} for text in TEXTS])
        write_jsonl("test.jsonl", [text for text in TEXTS[::10] if len(text.split()) > 20])
        options = {"near_duplicates": True, "exclude": "test.jsonl"}
    pretrain(8000, **options)
    first, validation = rows_of(), loader_of().validation_batch["input_ids"].tolist()
    pretrain(9000, **options)
    assert not state_of().additions  # The margin is used first.
    for tokens in (20_000, 45_000):
        result = pretrain(tokens)
    rows, loader = rows_of(), loader_of()
    assert len(state_of().additions) == 2
    assert rows[: len(first)] == first
    assert len(set(rows)) == len(rows) > 900
    assert loader.validation_batch["input_ids"].tolist() == validation
    trained = digests_of(loader.rows)
    assert len(set(trained)) == len(trained)
    assert min(trained) > 0.05 * 2**64
    documents = len(corpusmill.open("run/corpus"))
    assert sum(tokenized) == documents == 3000 * (1 + curates) - result["sample"]["unsampled"]
    if curates:
        tests = prepare("test.jsonl", "tokenizer")._documents.table(0, 100).digests
        assert not set(tests.tolist()) & set(trained)

    shown = RunView(Path("run"), ()).batch(Query(step="last"))["rows"]
    assert all(", addition 2: " in each["source"] for row in shown for each in row["documents"])

    # Nothing that the run needs is pruned, and it goes on under `train` too.
    prune("run/corpus", PruneSettings())
    shutil.rmtree("text")
    folder = "run/selection" if curates else "run/corpus"
    corpusmill.train(folder, "gpt2", "run", steps=state_of().steps + 2, quiet=True)
    assert rows_of()[: len(rows)] == rows


def test_a_run_whose_model_has_added_tokens_takes_more_with_the_corpus_tokenizer(tokenized):
    for tokens in (4000, 12_000):
        pretrain(tokens, objective="fim")
    _, added = Run("run").open_versions(state_of())
    assert added.tokenizer.vocab_size < state_of().corpus.tokenizer.vocab_size
    assert sum(tokenized) == len(corpusmill.open("run/corpus"))


def test_a_better_copy_in_a_later_slice_does_not_replace_a_document_that_the_run_has():
    write_jsonl("text/c.jsonl", [f"{text} quokka" for text in TEXTS if len(text.split()) > 25])
    write_jsonl("like.jsonl", [f"quokka {text} quokka" for text in sentences(200, seed=1)])
    pretrain(15_000, near_duplicates=True, like="like.jsonl", keep="100%")
    first = set(texts_of(corpusmill.open("run/selection")))
    pretrain(40_000)
    assert state_of().additions
    assert first <= set(texts_of(corpusmill.open("run/selection")))


def test_curate_counts_the_near_copies_of_held_out_documents_across_slices():
    write_jsonl("text/c.jsonl", [f"{text} quokka" for text in TEXTS if len(text.split()) > 25])
    for tokens in (50_000, 1_000_000):
        pretrain(tokens, dry_run=True)
    assert state_of().sample.shares[1:] == [1]
    prepare("text", "tokenizer")
    sliced, plain = (
        corpusmill.curate(c, workers=1)["validation"] for c in ("run/corpus", "corpus")
    )
    assert sliced == plain
    assert plain["with_near_copy"] > 10


@pytest.mark.kills
def test_killed_at_any_change_while_it_takes_more_text_it_ends_with_the_unbroken_weights():
    pretrain(4000, near_duplicates=True, chunk_size="1MB")
    shutil.copytree("run", "unbroken")
    pretrain(12_000, out="unbroken", chunk_size="1MB")
    shutil.copytree("run", "short")
    for moment in range(2, 100, 3):
        shutil.rmtree("run")
        shutil.copytree("short", "run")
        process = in_a_process(until_change, moment, ["run"], pretrain, 12_000, chunk_size="1MB")
        process.join()
        assert process.exitcode == -signal.SIGKILL
        is_past = bool(state_of().additions)
        pretrain(12_000, chunk_size="1MB")
        assert (weights(), losses()) == (weights("unbroken"), losses("unbroken"))
        assert len(chunks_in("run/corpus")) == len(chunks_in("unbroken/corpus"))
        if is_past:
            break
    assert moment > 10


@pytest.mark.parametrize(
    "lost", ["corpus/chunks/*/*", "corpus/versions/*", "selection/versions/*.kept"]
)
def test_what_the_drive_lost_of_a_grown_sample_is_made_again(lost):
    pretrain(4000, near_duplicates=True)
    pretrain(12_000)
    shutil.copytree("run", "whole")
    for path in Path("run").glob(lost):
        path.write_bytes(bytes(path.stat().st_size))
    for out in ("run", "whole"):
        pretrain(30_000, out=out)
    assert weights() == weights("whole")


def test_more_text_needs_the_input_as_it_was_and_the_function_that_judged_it():
    pretrain(4000, where=lambda document: True)
    assert "`where` function" in refusal(pretrain, 12_000)
    write_jsonl("text/a.jsonl", TEXTS[:1001])
    assert "has changed" in refusal(pretrain, 12_000)
    shutil.rmtree("text")
    assert pretrain(4500)["status"] == "finished"
    assert "text is not there" in refusal(pretrain, 12_000)
    assert pretrain(12_000, inputs="run/corpus")["status"] == "finished"
    assert len(set(rows_of())) < len(rows_of())


def test_before_its_first_step_a_run_may_get_another_length(tokenized):
    for tokens in (8000, 4000, 30_000):
        pretrain(tokens, dry_run=True)
    assert len(state_of().sample.shares) == 2
    pretrain(None, steps=1)
    assert sum(tokenized) == len(corpusmill.open("run/corpus")) == 3000


def test_a_run_that_was_killed_in_its_first_save_trains_on_the_text_that_it_adds(monkeypatch):
    def die(self, *arguments, **options):
        self.run.checkpoint(1).mkdir(parents=True)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Checkpoints, "save", die)
        pretrain(4000)
    assert pretrain(12_000)["sample"]["share"] < 0.5
    assert len(state_of().additions) == 1
    assert len(set(rows_of())) == len(rows_of())


def test_a_run_whose_checkpoints_are_missing_for_a_while_keeps_its_text():
    pretrain(4000)
    pretrain(12_000, callback=lambda line: line["step"] < 8)
    before = state_of()
    Path("run/checkpoints").rename("away")
    assert "checkpoint" in refusal(pretrain, 30_000)
    assert (state_of().sample, state_of().additions) == (before.sample, before.additions)


def test_a_sample_is_not_taken_for_all_the_text(monkeypatch, capfd):
    pretrain(20_000, out="usual", time_limit="0s")
    with monkeypatch.context() as patch:
        patch.setattr(sample_plan, "likely_tokens", lambda *_: 3_000_000)
        pretrain(20_000, callback=lambda line: False)
    assert state_of().sample.shares[1:]
    usual, grown = state_of("usual").recipe, state_of().recipe
    assert (grown.model, grown.optimizer) == (usual.model, usual.optimizer)
    assert grown.data.useful_passes == usual.data.useful_passes

    write_jsonl("test.jsonl", TEXTS[:5])
    pretrain(170_000, dry_run=True, exclude="test.jsonl", quiet=False)
    said = " ".join(capfd.readouterr().err.split())
    assert "is small for this run" not in said
    assert "any more that it takes are chosen as those were" in said


def test_a_budget_for_transferred_layers_is_guessed_from_their_size(monkeypatch):
    pretrain(2000, out="source")
    sizes = []
    monkeypatch.setattr(budget, "rough_size", lambda *_: budget.LADDER[-1])
    monkeypatch.setattr(budget, "rough_tokens", lambda *given: sizes.append(given[-1]) or 8000)
    monkeypatch.setattr("corpusmill._pretrain.command.train_in", lambda *_: {"status": "stopped"})
    pretrain(None, budget="1h", transfer="source", size=None)
    assert [size.name for size in sizes] == [state_of("source").recipe.model.size]


def test_a_run_that_began_on_all_its_input_goes_on_with_that():
    pretrain(None, steps=1, dry_run=True)
    state = json.loads(Path("run/corpusmill-run.json").read_text())
    del state["sample"], state["additions"]
    Path("run/corpusmill-run.json").write_text(json.dumps(state))
    Path("run/corpus/manifest.json").unlink()
    assert "sample" not in pretrain(4000)


@pytest.mark.parametrize("command", ["train", "pretrain"])
def test_a_branch_goes_on_in_the_order_of_a_grown_sample(command):
    pretrain(4000)
    pretrain(12_000)
    if command == "train":
        corpusmill.train("run/corpus", out="branch", branch="run", steps=4, quiet=True)
    else:
        pretrain(20_000, out="branch", branch="run", tokenizer=None)
        assert len(state_of("branch").additions) == 2
    rows = rows_of() + rows_of("branch")
    assert len(set(rows)) == len(rows)
    held_out = (loader_of(run).validation_batch["input_ids"].tolist() for run in ("run", "branch"))
    assert next(held_out) == next(held_out)


def test_a_run_from_a_model_draws_other_text_and_holds_out_nothing_that_was_added_to_that():
    pretrain(4000)
    pretrain(20_000)
    options = {"tokenizer": None, "size": None, "validation_fraction": 0.3}
    pretrain(20_000, out="next", init="run", **options)
    earlier, later = (set(digests_of(loader_of(run).rows)) for run in ("run", "next"))
    assert len(earlier & later) < len(later) / 2
    assert not earlier & set(digests_of(loader_of("next")._held_out))


def test_a_budget_keeps_its_guess_after_a_kill(monkeypatch):
    guesses = iter([8000, 30_000])
    monkeypatch.setattr(budget, "rough_tokens", lambda *_: next(guesses))
    monkeypatch.setattr("corpusmill._pretrain.command.train_in", lambda *_: {"status": "stopped"})
    for _ in range(2):
        pretrain(None, budget="1h")
        assert len(state_of().sample.shares) == 1
    assert next(guesses) == 30_000


def test_a_budget_that_buys_more_steps_than_planned_takes_more_text_in_the_same_call(monkeypatch):
    pretrain(8000, callback=lambda line: line["step"] < 2)
    monkeypatch.setattr(callbacks.KeepToBudget, "_last_step", lambda *_: 40)
    result = pretrain(None, budget="1h")
    assert (result["status"], len(state_of().additions)) == ("finished", 1)
    assert [line["step"] for line in metrics()] == list(range(1, 41))
    assert len(set(rows_of())) == 40 * 20
