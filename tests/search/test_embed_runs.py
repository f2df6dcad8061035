"""`finetune --task embed` from end to end, and `eval --test` on what it makes."""

import json
import os
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from forks import in_a_process
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from searching import PLAIN, TOPICS, embed, pairs, write_pairs
from stand_in_hub import stand_in_hub
from support import cli, files_in, prepare, prose, refusal, wait_for, write_jsonl
from training import losses, metrics, steps_logged, weights

import corpusmill
from corpusmill._base.console import SilentConsole
from corpusmill._finetune.pair_loader import PairLoader
from corpusmill._read.settings import ReadSettings
from corpusmill._read.tables import read_table
from corpusmill._run.folder import Run
from corpusmill._run.recipe import Embedding
from corpusmill._search import pieces
from corpusmill._search.pairs import pairs_of
from corpusmill._tasks.embedder import Splitter
from corpusmill._tasks.examples import Columns, Example
from corpusmill._tasks.judging import Known
from corpusmill._tokenize.tokenizer import load_tokenizer


@pytest.fixture
def table():
    write_pairs("train.csv", pairs(240))
    write_pairs("test.csv", pairs(48, seed=1))


@pytest.fixture(scope="module")
def trained(run_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_pairs(folder / "train.csv", pairs(240))
    embed(run_of("bert"), folder / "train.csv", folder / "run", epochs=8)
    return folder / "run"


def alternatives(result):
    return {x["name"].rpartition(", ")[2]: x["mrr"] for x in result["alternatives"]}


@pytest.mark.medium
def test_it_learns_what_counting_words_cannot_and_is_scored_beside_both(trained, run_of, table):
    done = cli("eval", trained, run_of("bert"), "--test", "test.csv", "--json")
    ours, start = (model["test"][0] for model in json.loads(done.stdout)["models"])
    assert ours["mrr"] > 0.9 > 0.5 > ours["baseline"]
    assert ours["beats_baseline"]
    assert alternatives(ours)["before this training"] == start["mrr"]
    assert alternatives(ours)["BM25"] == pytest.approx(ours["floor"])  # All passages tie.
    assert "48 queries among 12 passages" in done.stderr
    limited = corpusmill.eval(trained, test="test.csv", limit=3, quiet=True)["models"][0]["test"][0]
    assert (limited["count"], limited["passages"]) == (3, 12)
    assert {"val_loss", "val_mrr", "val_recall_at_1"} <= metrics(trained)[-1].keys()


def test_an_embedder_is_scored_on_how_alike_two_texts_are(trained):
    told = list(TOPICS.values())
    rows = [
        (query, f"{told[0]} it has", 5 * (n % 12 == 0)) for n, (query, _) in enumerate(pairs(48))
    ]
    write_pairs("sts.csv", rows, ("sentence1", "sentence2", "score"))
    found = corpusmill.eval(trained, test="sts.csv", quiet=True)["models"][0]["test"][0]
    assert found["spearman"] > 0.45 > found["baseline"]  # With so many ties, 0.48 is perfect.
    assert "column score seems to say how well" in refusal(embed, trained, "sts.csv")


@pytest.mark.medium
def test_training_that_makes_it_worse_is_no_success(trained, table, capsys):
    write_pairs("wrong.csv", [(x[0], y[1]) for x, y in pairwise(pairs(241))])
    result = embed(trained, "wrong.csv", validation="test.csv", epochs=4, quiet=False)
    assert (result["status"], result["best_step"], result["improved"]) == ("worse", 0, False)
    assert "Training made it worse on the held-out pairs" in capsys.readouterr().out
    kept, first = (load_file(f"{run}/model/model.safetensors") for run in ("run", trained))
    torch.testing.assert_close(kept, first, rtol=0, atol=0)
    assert "Training made it worse" in Path("run/model/README.md").read_text()

    # Here the held-out pairs are as wrong as the rest, and only the test shows it.
    flags = "--task", "embed", "--test", "test.csv", "--epochs", 4, "--out", "other", "--json"
    done = cli("finetune", trained, "wrong.csv", *flags, status=1)
    assert json.loads(done.stdout)["status"] == "worse"
    assert "Training made it worse on test.csv" in done.stderr
    assert "Training made it worse" in Path("other/model/README.md").read_text()


@pytest.mark.medium
@pytest.mark.parametrize("file", ["train.csv", "text.jsonl"])
def test_after_kills_it_ends_with_the_same_model(run_of, table, file):
    write_jsonl("text.jsonl", [text[:80] for text in prose()[:30]])
    shutil.copytree(run_of("bert") / "model", "first")
    paths = [Path(name).absolute() for name in ("first", file)]
    options = {"checkpoint_every": 3, "dropout": 0.1, "epochs": 4, "micro_batch_size": 20}
    unbroken = embed(*paths, "unbroken", **options)
    out = Path("run").absolute()
    for step in (5, 13):
        process = in_a_process(corpusmill.finetune, *paths, "embed", out, **options, **PLAIN)
        assert wait_for(lambda step=step: steps_logged() >= step, process.is_alive)
        process.kill()
        process.join()
        assert not Path("run/model").exists()
    assert corpusmill.search("run", "text.jsonl", "class", quiet=True)["results"]
    assert embed(*paths, out, **options)["mrr"] == unbroken["mrr"]
    assert (weights(), losses()) == (weights("unbroken"), losses("unbroken"))


@pytest.mark.medium
def test_a_budget_ends_it_early_with_a_decayed_rate(run_of, table):
    result = embed(run_of("bert"), epochs=10_000, budget="4s")
    rates = [line["lr"] for line in metrics()]
    assert result["step"] == result["steps"] == len(rates) < 7 * 10_000
    assert rates[-1] < max(rates)
    assert len(rates) < 8 or sum("val_mrr" in line for line in metrics()) > 1
    assert embed(run_of("bert"), epochs=None, budget="4s")["steps"] == result["steps"]
    message = refusal(corpusmill.finetune, run_of("bert"), "train.csv", out="other", budget="1m")
    assert "--budget is for --task embed" in message


def test_a_finished_run_is_only_scored_and_other_commands_say_what_it_is(run_of, table):
    embed(run_of("bert"), epochs=1)
    before = files_in("run/model", but=["README.md"])
    again = corpusmill.finetune(run_of("bert"), "train.csv", out="run", test="test.csv", **PLAIN)
    assert (again["count"], again["scored_on"]) == (48, "test")
    assert files_in("run/model", but=["README.md"]) == before
    assert "began on other examples" in refusal(embed, run_of("bert"), "test.csv", epochs=1)
    assert "--task" in refusal(corpusmill.finetune, run_of("bert"), "train.csv", "classify", "run")
    for function in (corpusmill.sample, corpusmill.chat, corpusmill.eval):
        assert "`corpusmill search`" in refusal(function, "run")


@pytest.mark.medium
def test_a_start_that_has_changed_is_neither_delivered_nor_the_baseline(trained, run_of, table):
    shutil.copytree(trained / "model", "first")
    write_pairs("wrong.csv", [(x[0], y[1]) for x, y in pairwise(pairs(241))])
    options = {"validation": "test.csv", "epochs": 4}
    process = in_a_process(
        corpusmill.finetune,
        *map(os.path.abspath, ("first", "wrong.csv")),
        *("embed", os.path.abspath("run")),
        **options | PLAIN | {"validation": os.path.abspath("test.csv"), "checkpoint_every": 1},
    )
    assert wait_for(lambda: steps_logged() >= 3, process.is_alive)
    process.kill()
    process.join()
    shutil.rmtree("first")
    shutil.copytree(run_of("bert") / "model", "first")
    result = embed("first", "wrong.csv", **options)
    assert (result["status"], result["best_step"] > 0) == ("worse", True)
    assert "before this training" not in alternatives(result)


def test_a_test_that_grades_its_rows_is_asked_about(trained, capsys):
    rows = [(*row, n % 2) for n, row in enumerate(pairs(12))]
    write_pairs("graded.csv", rows, ("query", "passage", "label"))
    assert "--text-key and --label-key" in refusal(corpusmill.eval, trained, test="graded.csv")
    corpusmill.eval(trained, test="graded.csv", text_key="query", label_key="passage")
    assert "counts as a match, whatever its label" in capsys.readouterr().err


def test_two_columns_of_short_texts_are_pairs_and_label_key_names_the_passage(run_of):
    rows = [(f"{asked} box", f"the {told} it has") for asked, told in TOPICS.items()]
    write_pairs("train.csv", rows, ("product", "description"))
    for out, options, order in (("a", {}, 1), ("b", {"label_key": "product"}, -1)):
        embed(run_of("bert"), out=out, epochs=1, **options)
        assert all((*x.texts, *x.labels)[::order] in rows for x in Known.of(Run(out)).train)


def test_the_tests_queries_are_not_trained_on(run_of, table):
    write_pairs("test.csv", [(query.upper(), own) for query, own in pairs(24)])
    assert embed(run_of("bert"), test="test.csv", epochs=1)["left_out"] == 24
    known = Known.of(Run("run"))
    assert not {x.texts[0] for x in known.train + known.validation} & {x for x, _ in pairs(24)}


@pytest.mark.medium
def test_it_is_published_as_a_model_of_sentence_transformers(trained, tmp_path):
    from sentence_transformers import SentenceTransformer

    with stand_in_hub(tmp_path / "hf") as hub:
        for _ in range(2):
            cli("publish", trained, "me/model", env=os.environ | hub.env)
        files = hub.repositories["me/model"]
    for name, content in files.items():
        Path("me/model", name).parent.mkdir(parents=True, exist_ok=True)
        Path("me/model", name).write_bytes(content)
    card = ModelCard.load("me/model/README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == (
        "sentence-transformers",
        "sentence-similarity",
    )
    names = {}
    exec(card.text.split("```python\n")[1].split("```")[0], names)
    own = SentenceTransformer(str(trained / "model")).encode(["Some text", "Another"])
    assert (names["passages"] == own).all()


def test_text_without_pairs_gives_pieces_of_its_documents(run_of, bpe):
    texts = [text[:900] for text in prose()[:6]]
    for number, text in enumerate(texts):
        Path("text").mkdir(exist_ok=True)
        Path(f"text/{number}.txt").write_text(text, encoding="utf-8")
    write_pairs("one.csv", [(n, text) for n, text in enumerate(texts)], ("id", "text"))
    prepare("text", bpe)
    for file in ("text", "one.csv", "corpus"):
        result = embed(run_of("bert"), file, f"{file}-run", epochs=1)
        assert "pieces of their passages" in result["caveats"][0]
        for (query,), (passage,) in Known.of(Run(f"{file}-run")).train:
            assert query in passage != query
            assert any(passage in text for text in texts)


def test_a_large_text_is_sampled_evenly(monkeypatch):
    from corpusmill._prepare.settings import JobSettings
    from corpusmill._search import records
    from corpusmill._shape.settings import ShapeSettings

    monkeypatch.setattr(pieces, "_MOST_PASSAGES", 50)
    monkeypatch.setattr(records, "_TABLE_SIZE", 7)
    write_jsonl("a.jsonl", [" ".join(f"{n}_{k}" for k in range(500)) for n in range(10, 100)])
    options = ShapeSettings(), ReadSettings(), JobSettings(), SilentConsole()
    found = pieces.pairs_of_pieces(records.open_records("a.jsonl", *options), 0)
    passages = {pair.labels[0] for pair in found}
    assert 45 <= len(passages) <= 50
    tenths = [sum(passage[0] == digit for passage in passages) for digit in "123456789"]
    assert max(tenths) - min(tenths) <= 1


def test_a_query_is_trained_on_the_part_of_a_long_passage_that_it_is_about(bpe):
    passage = " ".join(["the class has a name"] * 30 + ["123 456"] + ["a list of values"] * 30)
    splitter = Splitter(load_tokenizer(str(bpe)), Embedding(), 32)
    examples = [Example(("the 123 456",), (passage,)), Example(("class has",), (passage,))]
    batch = PairLoader(examples, splitter, 2, 0).batch_of([0, 1])
    texts = splitter._backend.decode_batch(batch["input_ids"].tolist())
    (own,) = (int(batch["labels"][n]) for n, text in enumerate(texts) if text == "the 123 456")
    assert "123 456" in texts[own]
    assert batch["excused"][batch["labels"] == own].tolist() == [[1 - own]]


def read(name, *keys, **settings):
    table = read_table(name, ReadSettings(**settings), SilentConsole(), 200)
    found = pairs_of(table, name, Columns(keys, ""), "")
    return [(*pair.texts, *pair.labels) for pair in found.file.examples]


@pytest.mark.parametrize(
    ("header", "keys", "order"),
    [
        (("passage", "id", "query"), (), (2, 0)),
        (("Soru", "Cevap", "Kategori"), (), (0, 1)),
        (("question", "answer", "context"), (), (0, 2)),
        (("title", "text", "claims"), (), (0, 1)),
        (("anchor", "positive", "negative"), (), (0, 1, 2)),
        (("x", "hard_negative", "y"), ("y", "x"), (2, 0, 1)),
        (("x", "y", "z"), ("z", "x", "y"), (2, 0, 1)),
        (None, (), (0, 1, 2)),
    ],
)
def test_the_columns_are_found(header, keys, order):
    rows = [[f"the {word} of row {n}" for word in ("first", "second", "third")] for n in range(3)]
    write_pairs("a.csv", rows, header)
    expected = [tuple(row[column] for column in order) for row in rows]
    assert read("a.csv", *keys, no_header=not header) == expected


def test_lists_of_passages_and_missing_negatives():
    write_jsonl("a.jsonl", [{"query": "q", "pos": ["a", "b"], "neg": ["c", "d"]}])
    write_jsonl("a.jsonl", [{"query": "r", "pos": ["e"]}, {"query": "s", "pos": []}], "a")
    assert read("a.jsonl") == [("q", "a", "c", "d"), ("q", "b", "c", "d"), ("r", "e")]


ROWS = list(pairs(12))
LONG = [(f"how do I change the name of class {n}?", f"It is the {n}th.") for n in range(9)]


@pytest.mark.parametrize(
    ("rows", "header", "message"),
    [
        (ROWS[:1], ..., "only one pair"),
        (ROWS[:1] * 20, ..., "only copies of it"),
        ([(query, "it") for query, _ in ROWS], ..., "only copies of one text under passage"),
        ([(query, query) for query, _ in ROWS], ..., "the same text in both"),
        ([(query, " ") for query, _ in ROWS], ..., "an empty cell in one of the columns"),
        ([("", own) for _, own in ROWS], ..., "an empty cell in one of the columns"),
        (ROWS[:2] + [(query, "") for query, _ in ROWS], ..., "first without a passage is line 4"),
        (ROWS[:3], ..., "none is held out"),
        ([("a class has a name",)] * 20, ("text",), "only copies"),
        ([(*row, "is it a third") for row in ROWS], ("x", "y", "z"), "--text-key, twice"),
        ([(*row, n % 2) for n, row in enumerate(ROWS)], ("query", "passage", "label"), "how well"),
        (LONG, None, "--no-header"),
    ],
)
def test_a_file_that_teaches_nothing_or_the_wrong_thing_is_refused(run_of, rows, header, message):
    write_pairs("train.csv", rows, *[header] * (header is not ...))
    assert message in refusal(embed, run_of("bert"))
    assert not Path("run").exists()


def test_pairs_behind_a_bad_first_line_are_not_taken_for_plain_text(run_of):
    Path("a.jsonl").write_text("# exported\n")
    write_jsonl("a.jsonl", [{"query": query, "passage": own} for query, own in ROWS], "a")
    assert "line 1" in refusal(embed, run_of("bert"), "a.jsonl")


def test_a_few_empty_cells_are_counted(run_of, capsys):
    write_pairs(
        "train.csv", [*pairs(24), ("", "alone"), ("why", "#N/A"), ("same", "Same"), *pairs(1)]
    )
    embed(run_of("bert"), epochs=1, quiet=False)
    said = capsys.readouterr().err
    assert "2 rows with an empty cell left out" in said
    assert "2 rows left out as a copy, or for having one text twice" in said
