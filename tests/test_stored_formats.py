"""Files that earlier releases wrote keep working, and those of later ones are refused."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import xxhash
from fixtures.record import (
    EXPORTS,
    INPUTS,
    LAYOUTS,
    PREPARED,
    RUNS,
    STEPS,
    STOPPED_AT,
    describe,
    describe_input,
    pretrain,
    train_sharded,
)
from modelzoo import read_hdf5
from ranks import Job
from support import ROOT, chunks_in, files_in, prepare, refusal
from training import checkpoints, metrics

import corpusmill

FIXTURES = ROOT / "tests" / "fixtures"
UPGRADE = "has format 2, and this corpusmill reads up to 1. Upgrade corpusmill."


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("format-*")))
def expected(request):
    """The files lie in the working folder, far from where they were made."""
    shutil.copytree(FIXTURES / request.param, ".", dirs_exist_ok=True)
    parts = (json.loads(path.read_text()) for path in Path().glob("expected*.json"))
    return {name: value for part in parts for name, value in part.items()}


def stored_work():
    """Every chunk, plan and exported data file, here and in the cache, with its bytes and time."""
    found = {}
    for root in (Path(), Path(os.environ["CORPUSMILL_CACHE"])):
        for path in root.rglob("*"):
            is_data = path.suffix in (".h5", ".bin", ".idx") and "checkpoints" not in path.parts
            if is_data or path.suffix in (".chunk", ".plan"):
                found[path] = path.read_bytes(), path.stat().st_mtime_ns
    return found


def assert_only_plans_are_new(before):
    """Plans are a cache, which a release may fill again under other keys."""
    now = stored_work()
    assert before.items() <= now.items()
    assert {path.suffix for path in now.keys() - before.keys()} <= {".plan"}


def resume(name):
    return corpusmill.train(RUNS[name][0], out=name, precision="fp32", device="cpu", quiet=True)


@pytest.mark.parametrize("has_plans", [True, False])
@pytest.mark.parametrize("name", PREPARED)
def test_a_corpus_gives_the_same_ids_rows_and_order(expected, first_cuts, name, has_plans):
    if not has_plans:
        shutil.rmtree(f"{name}/plans")
    before = stored_work()
    assert describe(corpusmill.open(name), LAYOUTS[name]) == expected[name]
    assert_only_plans_are_new(before)


@pytest.mark.parametrize("name", PREPARED)
def test_an_upgrade_tokenizes_nothing(expected, name, forbid_tokenizing):
    forbid_tokenizing()
    report = prepare("text.jsonl", "tokenizer", name, **PREPARED[name]).report
    assert (report["up_to_date"], report["fingerprint"]) == (True, expected[name]["fingerprint"])


def test_examples_that_a_correction_may_touch_are_tokenized_once_more(expected):
    before = expected["labelled"]
    assert [ids.tolist() for ids in corpusmill.open("labelled")] == before
    corpus = prepare("labelled.jsonl", "tokenizer", "labelled", chunk_size="2kB")
    assert [ids.tolist() for ids in corpus] == before[:55] + before[56:]
    assert corpus.report["documents_tokenized"] == len(corpus)
    assert "makes some examples otherwise" in corpus.report["reasons"][0]
    assert prepare("labelled.jsonl", "tokenizer", "labelled", chunk_size="2kB").report["up_to_date"]


@pytest.mark.parametrize("has_plans", [True, False])
@pytest.mark.parametrize("name", INPUTS)
def test_tables_chats_and_pairs_give_the_same_ids_spans_and_rows(
    expected, first_cuts, name, has_plans
):
    if not has_plans:
        shutil.rmtree(f"{name}/plans")
    before = stored_work()
    assert describe_input(corpusmill.open(name), name) == expected[name]
    assert_only_plans_are_new(before)


@pytest.mark.parametrize("name", ["chats", "pairs"])
def test_chats_and_pairs_are_tokenized_once_more_to_the_same_corpus(expected, name):
    file, options, _ = INPUTS[name]
    before = stored_work()
    corpus = prepare(file, "tokenizer", name, **options)
    assert corpus.report["documents_tokenized"] == len(corpus)
    assert corpus.fingerprint == expected[name]["fingerprint"]
    assert before.items() < stored_work().items()
    assert prepare(file, "tokenizer", name, **options).report["up_to_date"]


def test_examples_that_no_correction_can_touch_are_not_tokenized_again(forbid_tokenizing):
    """Their chunks lie under the keys of that release, and their file has moved."""
    stored = FIXTURES / "20a5978"
    earlier = corpusmill.open(shutil.copytree(stored / "answers", "answers"))
    forbid_tokenizing()
    for _ in range(2):
        file = shutil.copy(stored / "answers.jsonl", "answers.jsonl")
        report = prepare(file, stored / "tokenizer", "answers").report
        assert (report["up_to_date"], report["fingerprint"]) == (True, earlier.fingerprint)


@pytest.mark.parametrize("name", sorted(INPUTS.keys() - {"chats", "pairs"}))
def test_tables_are_not_tokenized_again(expected, name, forbid_tokenizing):
    """The files have moved, so they are read again, and must give the very same records."""
    file, options, _ = INPUTS[name]
    before = stored_work()
    forbid_tokenizing()
    report = prepare(file, "tokenizer", name, **options).report
    assert (report["up_to_date"], report["documents_tokenized"]) == (True, 0)
    assert report["fingerprint"] == expected[name]["fingerprint"]
    assert stored_work() == before


@pytest.mark.parametrize("name", INPUTS)
def test_tables_chats_and_pairs_give_the_same_corpus_afresh(expected, first_cuts, name):
    file, options, _ = INPUTS[name]
    corpus = prepare(file, "tokenizer", "fresh", **options)
    assert corpus.report["documents_tokenized"] == len(corpus)
    assert describe_input(corpus, name) == expected[name]


def export(format, out):
    corpus, options = EXPORTS[format]
    return corpusmill.export(corpus, format, out, workers=1, quiet=True, **options)


def arrays_in(folder):
    return {name: values.tolist() for name, values in read_hdf5(folder).items()}


@pytest.mark.parametrize("format", ["megatron", "hdf5"])
def test_an_earlier_export_is_written_again_once_and_the_users_files_stay(expected, format):
    Path(format, "notes.txt").write_text("mine")
    names = files_in(format).keys()
    assert export(format, format)["files_written"]
    assert files_in(format).keys() == names
    assert Path(format, "notes.txt").read_text() == "mine"
    before = stored_work()
    assert export(format, format)["files_written"] == 0
    assert stored_work() == before


def test_exports_come_out_the_same_afresh(expected, first_cuts):
    """HDF5's own bytes may change with its library, so the arrays are compared."""
    export("hdf5", "fresh-hdf5")
    assert arrays_in("fresh-hdf5")["data"] == arrays_in("hdf5")["data"]
    assert files_in("fresh-hdf5")["data_params.json"] == files_in("hdf5")["data_params.json"]
    export("megatron", "fresh-megatron")
    journal = [".corpusmill-export.jsonl"]
    assert files_in("fresh-megatron", but=journal) == files_in("megatron", but=journal)


@pytest.fixture
def modelzoo_corpus(expected):
    """Its folder is named after the input's absolute path, so it gets the name for this place."""
    [folder], source = Path("modelzoo/corpora").iterdir(), str(Path("modelzoo/input").absolute())
    place = json.dumps([source, "", "modelzoo/input"], separators=(",", ":"), ensure_ascii=False)
    name = f"cerebras-input-{xxhash.xxh3_128_hexdigest(place.encode())[:12]}"
    return folder.rename(folder.with_name(name))


def test_a_modelzoo_job_only_writes_its_files_again(expected, modelzoo_corpus, forbid_tokenizing):
    params = Path("modelzoo/output/data_params.json").read_text()
    forbid_tokenizing()
    result = corpusmill.cerebras("modelzoo/config.yaml", quiet=True)
    assert (result["documents_tokenized"], result["files_written"] > 0) == (0, True)
    before = stored_work()
    assert corpusmill.cerebras("modelzoo/config.yaml", quiet=True)["files_written"] == 0
    assert stored_work() == before
    assert Path("modelzoo/output/data_params.json").read_text() == params
    assert describe(corpusmill.open(modelzoo_corpus), []) == expected["modelzoo"]


@pytest.mark.parametrize("has_corpus", [True, False])
def test_a_modelzoo_job_gives_the_same_arrays(modelzoo_corpus, has_corpus):
    Path("modelzoo/output").rename("earlier")
    if not has_corpus:
        shutil.rmtree(modelzoo_corpus)
    result = corpusmill.cerebras("modelzoo/config.yaml", quiet=True)
    assert (result["documents_tokenized"] == 0) is has_corpus
    assert arrays_in("modelzoo/output")["data"] == arrays_in("earlier")["data"]


def resume_on_two_ranks():
    [results] = Job(partial(train_sharded, "sharded", parallel="fsdp")).results()
    return results[0]


@pytest.mark.parametrize(
    ("name", "go_on"),
    [
        *(pytest.param(name, partial(resume, name), id=name) for name in RUNS),
        pytest.param("pretrained", partial(pretrain, "pretrained"), id="pretrain"),
        pytest.param("sharded", partial(train_sharded, "sharded"), id="sharded, on one rank"),
        pytest.param(
            "sharded", resume_on_two_ranks, id="sharded, on two ranks", marks=pytest.mark.medium
        ),
    ],
)
def test_a_run_goes_on_as_it_would_have(expected, name, go_on, forbid_tokenizing):
    assert corpusmill.sample(name, "The", tokens=2, quiet=True)["step"] == STOPPED_AT
    before, work = metrics(name), stored_work()
    forbid_tokenizing()
    assert go_on()["step"] == STEPS
    assert_only_plans_are_new(work)
    assert metrics(name)[:STOPPED_AT] == before  # their speeds too, so they were not done again
    assert [line["loss"] for line in metrics(name)] == pytest.approx(expected[name], abs=1e-4)


def raise_format(path, newer=2):
    path = Path(path)
    if path.suffix == ".json":
        path.write_text(json.dumps({"format": newer, "all else": "may differ"}))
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
    raise_format("gpt2/corpusmill-run.json", 3)
    message = "The run gpt2 has format 3, and this corpusmill reads up to 2. Upgrade corpusmill."
    before = files_in("gpt2")
    assert refusal(resume, "gpt2") == message
    assert refusal(corpusmill.sample, "gpt2") == message
    assert files_in("gpt2") == before


def test_a_newer_checkpoint_is_refused_and_not_passed_over(expected):
    """Taken for damage, it would be deleted once training had gone on from the older one."""
    older = checkpoints("gpt2")[0]
    newer = shutil.copytree(older, older.with_name(f"step-{STOPPED_AT + 2:08d}"))
    raise_format(newer / "state.bin")
    assert UPGRADE in refusal(resume, "gpt2")
    assert checkpoints("gpt2") == [older, newer]
