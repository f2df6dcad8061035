"""What the pages are told, without a browser."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import prepare, prose, refusal, sentences, write_jsonl

import corpusmill
from corpusmill._rows import order
from corpusmill._run.folder import Run
from corpusmill._view import curves
from corpusmill._view.curation import CurationView
from corpusmill._view.differences import differences
from corpusmill._view.server import Query


@pytest.fixture(scope="module")
def selection(tmp_path_factory, bpe):
    """It has every kind of choice, and copies that differ in length and in score."""
    folder = tmp_path_factory.mktemp("curated")
    texts = [*prose()[:150], *sentences(40)]
    texts += [f"{text} {'name ' * (n % 3)}" for n, text in enumerate(prose()[:90])]
    records = [{"text": text, "year": n % 9} for n, text in enumerate(texts)]
    corpus = prepare(
        write_jsonl(folder / "in.jsonl", records),
        bpe,
        folder / "c",
        keep_field="year",
        chunk_size="20kB",
    )
    choices = {"like": write_jsonl(folder / "good.jsonl", prose()[200:260]), "keep": "40%"}
    choices |= {"exclude": write_jsonl(folder / "test.jsonl", prose()[7:9]), "where": "year>0"}
    corpusmill.curate(
        corpus, folder / "kept", rules=True, near_duplicates=True, workers=1, quiet=True, **choices
    )
    return CurationView(corpusmill.open(folder / "kept")._documents)


@settings(max_examples=15)
@given(
    rules=st.sampled_from("01"),
    near_duplicates=st.sampled_from("01"),
    language=st.sampled_from(["none", "en"]),
    limits=st.lists(
        st.sampled_from(["min-words=off", "max-word-length=4.7", "min-stop-words=4"])
        | st.sampled_from(
            ["min-letter-words=0.6", "language-share=1", "keep=5%", "keep=100%", "keep=900"]
        ),
        min_size=1,
    ),
)
def test_the_preview_keeps_what_its_command_keeps(
    selection, rules, near_duplicates, language, limits
):
    choices = {"rules": rules, "near_duplicates": near_duplicates, "language": language}
    found = selection.kept(Query(choices, limits=",".join(limits)))
    _, _, corpus, *words, _, _ = shlex.split(found["command"])
    options = {}
    for word, value in zip(words, [*words[1:], "--"], strict=True):
        name = word[2:].replace("-", "_")
        if word.startswith("--"):
            given = [*options.get(name, []), value] if name == "threshold" else value
            options[name] = value.startswith("--") or given
    result = corpusmill.curate(corpus, workers=1, quiet=True, **options)
    assert (found["documents"], found["tokens"]) == (result["documents"], result["tokens"])


@given(
    weights=st.lists(st.integers(1, 9), min_size=3, max_size=3),
    starts=st.lists(st.integers(0, 40), min_size=3, max_size=3),
)
def test_a_rows_positions_are_those_at_which_the_mixture_has_it(bpe, monkeypatch, weights, starts):
    monkeypatch.setattr(order, "WINDOW", 2)
    monkeypatch.setattr(order, "_BLOCK_TOKENS", 128)
    order._windows.cache_clear()
    order._shuffled_rows.cache_clear()
    names = [name for name in "abc" if not Path(name).exists()]
    for name in names:
        prepare([{"text": text} for text in sentences(9, ord(name))], bpe, name)
    parts = [corpusmill.open(name).rows(64) for name in "abc"]
    mixture = corpusmill.mix(dict(zip(parts, weights, strict=True)))._mixture
    mixture.starts = starts
    located = map(mixture.locate, range(120))
    rows = [(number, mixture.parts[number].order.row_at(at)) for number, at in located]
    for wanted in set(rows):
        expected = [position for position, row in enumerate(rows) if row == wanted]
        assert list(mixture.positions_of(*wanted, 120)) == expected
    order._windows.cache_clear()
    order._shuffled_rows.cache_clear()


def test_the_curves_follow_a_file_that_grows_is_torn_and_goes_back(monkeypatch):
    monkeypatch.setattr(curves, "_BLOCK_BYTES", 300)
    lines = [{"step": step, "loss": step / 2} for step in range(1, 61)]
    lines[0] |= {"initial_val_loss": 9.0}
    lines[40] |= {"val_loss": 3.0, 'val_loss/"a"': None}
    path, metrics = write_jsonl("run/metrics.jsonl", lines[:30]), curves.Metrics(Run("run"))
    assert metrics.read()[1] == lines[29]
    write_jsonl(path, lines[30:], "a")
    path.write_text(path.read_text() + '{"step": 61, "lo')
    series, last = metrics.read()
    assert (last, metrics.line(41), metrics.line(61)) == (lines[-1], lines[40], None)
    assert series["loss"].extremes() == [(line["step"], line["loss"]) for line in lines]
    assert series["val_loss"].extremes() == [(0, 9.0), (41, 3.0)]
    write_jsonl(path, [line | {"loss": 1.0} for line in lines * 2])
    assert set(metrics.read()[0]["loss"].values) == {1.0}


@given(st.integers(1, 9000), st.integers(0, 99))
def test_thinning_keeps_the_ends_and_the_extremes(count, seed):
    values = np.random.default_rng(seed).random(count)
    kept = dict(curves.Curve(np.arange(count), values).extremes())
    assert len(kept) <= 1500
    assert {0, count - 1, values.argmin(), values.argmax()} <= kept.keys()


@given(*[st.text("ab 中\n.", max_size=30)] * 2)
def test_the_differences_spell_both_texts(kept, other):
    stretches = differences(kept, other)
    assert "".join(text for kind, text in stretches if kind != "added") == kept
    assert "".join(text for kind, text in stretches if kind != "removed") == other


def test_only_runs_are_compared(corpus_path):
    assert "is not a run, and only runs" in refusal(corpusmill.view, [corpus_path, "other"])
    assert "Name 1 to 8 runs" in refusal(corpusmill.view, ["run"] * 9)
    assert "TARGET is a path" in refusal(corpusmill.view, 5)


@pytest.mark.medium
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "longformer", "bigbird"])
def test_a_run_writes_samples(run_of, family):
    (line,) = map(json.loads, (run_of(family) / "samples.jsonl").read_text().splitlines())
    assert (line["step"], len(line["samples"])) == (3, 3)
    for parts in line["samples"]:
        assert {part.get("is_written", False) for part in parts} == {False, True}
