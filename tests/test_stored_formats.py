"""Files that earlier releases wrote keep working, and those of later ones are refused."""

import json
import shutil
from pathlib import Path

import pytest
from fixtures.record import LAYOUTS, PREPARED, RUNS, STEPS, STOPPED_AT, describe
from support import ROOT, chunks_in, files_in, prepare, refusal
from training import checkpoints, metrics

import corpusmill

FIXTURES = ROOT / "tests" / "fixtures"
UPGRADE = "has format 2, and this corpusmill reads up to 1. Upgrade corpusmill."


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("format-*")))
def expected(request):
    """The files lie in the working folder, far from where they were made."""
    shutil.copytree(FIXTURES / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def resume(name):
    return corpusmill.train(RUNS[name][0], out=name, precision="fp32", device="cpu", quiet=True)


@pytest.mark.parametrize("has_plans", [True, False])
@pytest.mark.parametrize("name", PREPARED)
def test_a_corpus_gives_the_same_ids_rows_and_order(expected, name, has_plans):
    if not has_plans:
        shutil.rmtree(f"{name}/plans")
    assert describe(corpusmill.open(name), LAYOUTS[name]) == expected[name]


@pytest.mark.parametrize("name", PREPARED)
def test_an_upgrade_tokenizes_nothing(expected, name, forbid_tokenizing):
    forbid_tokenizing()
    report = prepare("text.jsonl", "tokenizer", name, **PREPARED[name]).report
    assert (report["up_to_date"], report["fingerprint"]) == (True, expected[name]["fingerprint"])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_as_it_would_have(expected, name):
    assert corpusmill.sample(name, "The", tokens=2, quiet=True)["step"] == STOPPED_AT
    before = metrics(name)
    assert resume(name)["step"] == STEPS
    assert metrics(name)[:STOPPED_AT] == before  # their speeds too, so they were not done again
    assert [line["loss"] for line in metrics(name)] == pytest.approx(expected[name], abs=1e-4)


def raise_format(path):
    path = Path(path)
    if path.suffix == ".json":
        path.write_text(json.dumps({"format": 2, "all else": "may differ"}))
    else:
        path.write_bytes(path.read_bytes()[:-1] + b"2")


def test_a_newer_corpus_is_refused(expected):
    raise_format("plain/manifest.json")
    before = files_in("plain")
    assert UPGRADE in refusal(corpusmill.open, "plain")
    assert UPGRADE in refusal(prepare, "text.jsonl", "tokenizer", "plain", **PREPARED["plain"])
    assert UPGRADE in refusal(resume, "bert")
    assert files_in("plain") == before


def test_a_newer_chunk_is_refused_and_not_mended(expected):
    raise_format(chunk := chunks_in("marked")[0])
    before = chunk.read_bytes()
    assert refusal(lambda: corpusmill.open("marked")[0]) == f"{chunk} {UPGRADE}"
    assert UPGRADE in refusal(prepare, "text.jsonl", "tokenizer", "marked", **PREPARED["marked"])
    assert chunk.read_bytes() == before


def test_a_newer_run_is_refused(expected):
    raise_format("gpt2/corpusmill-run.json")
    before = files_in("gpt2")
    assert refusal(resume, "gpt2") == f"The run gpt2 {UPGRADE}"
    assert refusal(corpusmill.sample, "gpt2") == f"The run gpt2 {UPGRADE}"
    assert files_in("gpt2") == before


def test_a_newer_checkpoint_is_refused_and_not_passed_over(expected):
    """Taken for damage, it would be deleted once training had gone on from the older one."""
    older = checkpoints("gpt2")[0]
    newer = shutil.copytree(older, older.with_name(f"step-{STOPPED_AT + 2:08d}"))
    raise_format(newer / "state.bin")
    assert UPGRADE in refusal(resume, "gpt2")
    assert checkpoints("gpt2") == [older, newer]
