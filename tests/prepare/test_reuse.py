"""Never twice, never stale, and always a reason."""

import gzip
import json
import os
import shutil
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    chunks_in,
    cli,
    files_in,
    hub_tokenizer,
    prepare,
    refusal,
    sentences,
    settle,
    texts_of,
    write_jsonl,
)

import corpusmill
from corpusmill._read.streams import RetryingFile

TEXTS = sentences(3000)
SMALL = {"chunk_size": "8kB"}  # some forty chunks, as 1 GB has at the usual size


@pytest.fixture
def first(bpe):
    shutil.copytree(bpe, "tok")
    write_jsonl("train.jsonl", TEXTS)
    settle()
    return prepare("train.jsonl", "tok", **SMALL)


def again(inputs="train.jsonl", tokenizer="tok", out="corpus", **options):
    """Prepare, after checking that `explain` foretells it and writes nothing."""
    options = SMALL | options
    before = files_in(".") | files_in(os.environ["CORPUSMILL_CACHE"])
    told = corpusmill.explain(inputs, tokenizer, out, quiet=True, **options)
    assert files_in(".") | files_in(os.environ["CORPUSMILL_CACHE"]) == before
    corpus = prepare(inputs, tokenizer, out, **options)
    assert (told["up_to_date"], told["reasons"]) == (
        corpus.report["up_to_date"],
        corpus.report["reasons"],
    )
    return corpus


def edit_tokenizer(change):
    spec = json.loads(Path("tok/tokenizer.json").read_text())
    change(spec)
    Path("tok/tokenizer.json").write_text(json.dumps(spec, indent=1))


def _touch():
    os.utime("train.jsonl")
    return {}


def _compress():
    Path("train.jsonl.gz").write_bytes(gzip.compress(Path("train.jsonl").read_bytes()))
    return {"inputs": "train.jsonl.gz"}


def _resave():
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained("tok").save_pretrained("resaved")
    return {"tokenizer": "resaved"}


def _as_an_older_library_wrote_it():
    def change(spec):
        spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
        for key in ("type", "byte_fallback", "ignore_merges"):
            del spec["model"][key]
        del spec["pre_tokenizer"]["use_regex"]

    edit_tokenizer(change)
    return {}


HARMLESS = {
    "nothing": dict,
    "touching": _touch,
    "copying the input": lambda: {"inputs": shutil.copy("train.jsonl", "copy.jsonl")},
    "renaming the input": lambda: {"inputs": shutil.move("train.jsonl", "other.jsonl")},
    "moving the input": lambda: {"inputs": os.renames("train.jsonl", "d/train.jsonl") or "d"},
    "compressing the input": _compress,
    "moving the corpus": lambda: {"out": shutil.move("corpus", "moved")},
    "copying the corpus": lambda: {"out": shutil.copytree("corpus", "copied")},
    "another out": lambda: {"out": "elsewhere"},
    "no out": lambda: {"out": None},
    "another worker count": lambda: {"workers": 2},
    "naming the field": lambda: {"text_key": "text"},
    "renaming the tokenizer": lambda: {"tokenizer": shutil.move("tok", "renamed")},
    "saving the tokenizer again": _resave,
    "a tokenizer file in an older style": _as_an_older_library_wrote_it,
    "losing the manifest": lambda: Path("corpus/manifest.json").write_text("") or {},
}


@pytest.mark.medium
@pytest.mark.parametrize("change", HARMLESS)
def test_nothing_is_tokenized_after(first, forbid_tokenizing, change):
    forbid_tokenizing()
    corpus = again(**HARMLESS[change]())
    assert corpus.fingerprint == first.fingerprint
    assert corpus.report["documents_tokenized"] == 0
    assert corpus.report["up_to_date"] == (
        change not in ("another out", "no out", "losing the manifest")
    )
    assert texts_of(corpus) == TEXTS


def test_the_proof_of_a_hit_can_fail(first, forbid_tokenizing):
    forbid_tokenizing()
    with pytest.raises(AssertionError, match="something was tokenized"):
        prepare(write_jsonl("new.jsonl", ["new"]), "tok")


def test_nothing_is_tokenized_after_upgrading_libraries(first, forbid_tokenizing, monkeypatch):
    monkeypatch.setattr("corpusmill._tokenize.checks._build_of", lambda package: "newer")
    for package in ("tokenizers", "numpy", "corpusmill"):
        monkeypatch.setattr(f"{package}.__version__", "99.0")
    forbid_tokenizing()
    assert again(**_touch()).report["up_to_date"]


@pytest.mark.medium
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_a_published_tokenizer_is_the_same_when_saved_again(name, forbid_tokenizing):
    from transformers import AutoTokenizer

    hub_tokenizer(name)
    before = prepare(write_jsonl("in.jsonl", TEXTS[:5]), name)
    AutoTokenizer.from_pretrained(name).save_pretrained("saved")
    forbid_tokenizing()
    assert prepare("in.jsonl", "saved").fingerprint == before.fingerprint


def test_a_csv_saved_again_by_a_spreadsheet_is_the_same(bpe, forbid_tokenizing):
    Path("in.csv").write_text("id,text\n" + "".join(f"1,{text}\n" for text in TEXTS[:50]))
    prepare("in.csv", bpe)
    Path("in.csv").write_text(
        "Text;new\r\n" + "".join(f'"{t}";2\r\n' for t in TEXTS[:50]), "utf-16"
    )
    forbid_tokenizing()
    assert prepare("in.csv", bpe).report["up_to_date"]


def test_going_back_to_an_earlier_tokenizer(first, wordpiece, forbid_tokenizing):
    assert again(tokenizer=wordpiece).report["documents_tokenized"] == len(TEXTS)
    assert texts_of(corpusmill.open("corpus", fingerprint=first.fingerprint)) == TEXTS
    forbid_tokenizing()
    assert again().fingerprint == corpusmill.open("corpus").fingerprint == first.fingerprint


@pytest.fixture
def opened(monkeypatch):
    """The sizes of the inputs that get opened from here on."""
    sizes, real = [], RetryingFile.__init__
    monkeypatch.setattr(RetryingFile, "__init__", lambda s, *a: sizes.append(a[1]) or real(s, *a))
    return sizes


def test_an_unchanged_file_is_not_even_read(first, opened):
    small = write_jsonl("more.jsonl", ["one more"]).stat().st_size
    settle()
    prepare(["train.jsonl", "more.jsonl"], "tok", **SMALL)
    assert opened == [small]


def test_trusting_sizes_spares_a_remounted_file(first, opened):
    _touch()
    assert again(trust_sizes=True).report["up_to_date"]
    assert not opened


def test_one_byte_changed_at_the_same_size_and_time(first):
    stat = os.stat("train.jsonl")
    write_jsonl("train.jsonl", texts := [*TEXTS[:1500], "X" + TEXTS[1500][1:], *TEXTS[1501:]])
    os.utime("train.jsonl", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    settle()
    corpus = again()
    assert texts_of(corpus) == texts
    assert corpus.report["reasons"][0].startswith("train.jsonl: its content changed")


def test_one_merge_changed_under_the_same_name(first):
    edit_tokenizer(lambda spec: spec["model"]["merges"].pop(3))
    corpus = again()
    assert corpus.report["documents_tokenized"] == len(TEXTS)
    assert corpus.report["reasons"][0].startswith("the tokenizer differs: 1 merge changed")


def test_an_added_token_is_named(first):
    reasons = again(add_token="<|new|>").report["reasons"]
    assert reasons[0].startswith("the tokenizer differs: 1 added token;")


def test_a_changed_template(first):
    again(template="{text}!")
    corpus = again(template="{text}?")
    assert texts_of(corpus)[0] == TEXTS[0] + "?"
    assert (
        "--template differs: it was '{text}!' and is now '{text}?'" in corpus.report["reasons"][0]
    )


@pytest.mark.parametrize(
    "options", [{"keep_field": ["id"]}, {"prompt_key": "id", "completion_key": "text"}]
)
def test_other_fields_of_the_same_file_are_no_change_of_it(bpe, options):
    Path("a.csv").write_text("id,text\nfirst,A class.\nsecond,A name.\n")
    prepare("a.csv", bpe)
    reasons = prepare("a.csv", bpe, **options).report["reasons"]
    assert reasons
    assert [reason for reason in reasons if "differs" not in reason] == []


def test_a_changed_hook(first):
    for ending in "!?":
        Path("hook.py").write_text(f"def text(record):\n    return record['text'] + '{ending}'\n")
        corpus = again(hook="hook.py:text")
        assert texts_of(corpus)[0] == TEXTS[0] + ending
    assert corpus.report["reasons"][0].startswith("the hook differs")


EDITS = {
    "212 records added at the end": TEXTS + sentences(212, seed=1),
    "changed, with 5 records more": TEXTS[:700] + sentences(5, seed=1) + TEXTS[700:],
    "changed, with 1 record more": ["a new first record", *TEXTS],
    "changed, with 3 records fewer": TEXTS[:2000] + TEXTS[2003:],
}


@pytest.mark.parametrize("reason", EDITS)
def test_an_edit_costs_only_the_chunks_around_it(first, reason):
    write_jsonl("train.jsonl", EDITS[reason])
    corpus = again()
    assert texts_of(corpus) == EDITS[reason]
    assert 0 < corpus.report["documents_tokenized"] < 0.15 * len(TEXTS)
    [told] = corpus.report["reasons"]
    assert told.startswith(f"train.jsonl: {reason}; ")
    assert told.endswith(f" of {corpus.report['chunks']} chunks to do")


def test_adding_and_removing_small_files(bpe):
    for i in range(0, len(TEXTS), 10):
        write_jsonl(f"d/{i:04}.jsonl", TEXTS[i : i + 10])
    settle()
    again("d", bpe)
    write_jsonl("d/1005.jsonl", ["new"])
    added = again("d", bpe)
    assert texts_of(added) == [*TEXTS[:1010], "new", *TEXTS[1010:]]
    assert added.report["reasons"][0].startswith("1 file added: d/1005.jsonl")
    os.remove("d/2000.jsonl")
    removed = again("d", bpe)
    assert len(removed) == len(TEXTS) - 9
    assert removed.report["reasons"][0].startswith("1 file removed: d/2000.jsonl")
    for corpus in (added, removed):
        assert corpus.report["documents_tokenized"] < 0.15 * len(TEXTS)


@pytest.mark.medium
@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 120)), min_size=1, max_size=8))
def test_any_history_of_edits_ends_in_the_chunks_of_a_fresh_start(bpe, tmp_path_factory, edits):
    os.chdir(tmp_path_factory.mktemp("history"))
    options = {"chunk_size": "4kB", "engine": "reference"}
    write_jsonl("d/first.jsonl", ["first"])
    for seed, (number, count) in enumerate(edits):
        write_jsonl(f"d/{number}.jsonl", sentences(count, seed))
        settle()
        kept = prepare("d", bpe, **options)
    fresh = prepare("d", bpe, "fresh", **options)
    assert (kept.path / "manifest.json").read_bytes() == (fresh.path / "manifest.json").read_bytes()


@pytest.mark.medium
@settings(max_examples=6)
@given(st.integers(2, 3), st.integers(1, 60), st.integers(0, 400))
def test_the_fingerprint_is_the_same_for_any_workers_cuts_and_files(
    bpe, tmp_path_factory, monkeypatch, workers, kilobytes, split
):
    def fingerprint(inputs, **options):
        monkeypatch.setenv("CORPUSMILL_CACHE", str(tmp_path_factory.mktemp("cache")))
        corpus = prepare(inputs, bpe, None, memory="4GB", **options)
        assert corpus.report["documents_tokenized"] == 400
        return corpus.fingerprint

    parts = [write_jsonl("a.jsonl", TEXTS[:split]), write_jsonl("b.jsonl", TEXTS[split:400])]
    whole = fingerprint(write_jsonl("all.jsonl", TEXTS[:400]))
    assert fingerprint(parts, workers=workers, chunk_size=f"{kilobytes}kB") == whole


@pytest.mark.medium
def test_workers_that_start_early_are_used_or_ended(bpe, monkeypatch):
    monkeypatch.setattr("corpusmill._prepare.head_start._WORTH_IT", 0)
    write_jsonl("in.jsonl", TEXTS)
    before = psutil.Process().children()
    assert texts_of(prepare("in.jsonl", bpe, workers=2, **SMALL)) == TEXTS
    assert "does not exist" in refusal(prepare, "in.jsonl", "a/b/c", "other", workers=2)
    assert psutil.Process().children() == before


def test_the_fingerprint_tells_order_and_borders_apart(bpe):
    versions = (["x", " y"], [" y", "x"], ["x y"], ["x", " y", " y"])
    assert len({prepare(write_jsonl("in.jsonl", v), bpe).fingerprint for v in versions}) == 4


@pytest.mark.medium
def test_a_finished_corpus_needs_no_network_and_no_hub_cache(tmp_path):
    hub_tokenizer(name := "openai-community/gpt2")
    prepare(write_jsonl("in.jsonl", TEXTS[:5]), name)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "none")}
    done = cli("prepare", "in.jsonl", "--tokenizer", name, "--out", "corpus", "--json", env=offline)
    assert json.loads(done.stdout)["up_to_date"]
    unknown = cli("prepare", "in.jsonl", "--tokenizer", "no/such", env=offline, status=2)
    assert "The tokenizer no/such is not a path here" in unknown.stderr


def test_a_moved_corpus_opens_without_its_inputs(first):
    shutil.move("corpus", "moved")
    shutil.rmtree("tok")
    os.remove("train.jsonl")
    assert texts_of(corpusmill.open("moved")) == TEXTS


def test_a_folder_of_other_files_is_refused(bpe):
    write_jsonl("data/in.jsonl", ["a"])
    assert "holds other files (in.jsonl)" in refusal(prepare, "data", bpe, "data")
    assert os.listdir("data") == ["in.jsonl"]


@pytest.mark.medium
def test_mending_a_late_bad_record_keeps_the_work_before_it(bpe):
    with write_jsonl("train.jsonl", TEXTS).open("a") as file:
        file.write("{broken\n")
    assert "line 3001" in refusal(prepare, "train.jsonl", bpe, workers=2, **SMALL)
    assert len(chunks_in()) > 30
    write_jsonl("train.jsonl", TEXTS)
    assert prepare("train.jsonl", bpe, **SMALL).report["documents_tokenized"] < 200


# The caller waits until another process has begun.
WAITS_FOR_HELP = """
import os, pathlib, time

def text(record):
    if record.get("n", 1) % 100 == 0 and "CALLER" in os.environ:
        if os.environ["CALLER"] != str(os.getpid()):
            pathlib.Path("helper").touch()
        while not os.path.exists("helper"):
            time.sleep(0.01)
    return record["text"]
"""


@pytest.mark.medium
def test_one_chunk_is_the_same_when_other_processes_help(bpe, monkeypatch):
    Path("hook.py").write_text(WAITS_FOR_HELP)
    records = [{"text": text, "n": n} for n, text in enumerate(sentences(30_000))]
    records[9000], records[20_000] = {"text": ""}, {"other": 1}
    options = {"keep_field": "n", "on_error": "skip", "hook": "hook.py:text"}
    prepare(write_jsonl("in.jsonl", records), bpe, "alone", **options)
    monkeypatch.setenv("CORPUSMILL_CACHE", "another cache")
    monkeypatch.setenv("CALLER", str(os.getpid()))
    prepare("in.jsonl", bpe, "helped", **options | {"workers": 2})
    assert Path("helper").exists()
    assert [path.read_bytes() for path in chunks_in("helped")] == [
        chunks_in("alone")[0].read_bytes()
    ]
