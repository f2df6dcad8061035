"""A selection opens as a corpus of its documents, and is the same however it is made."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from curating import all_choices, as_flags, corpus_of, curate, dropped, mixed_texts, paragraphs
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ROOT,
    cli,
    files_in,
    flip_a_byte,
    kill,
    refusal,
    sentences,
    start,
    texts_of,
    wait_for,
    write_jsonl,
)
from training import options_for, train, weights

import corpusmill
from corpusmill._base.console import SilentConsole
from corpusmill._base.executor import LocalExecutor
from corpusmill._curate import attributes
from corpusmill._curate.command import select
from corpusmill._curate.settings import CurateSettings
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._store.prune import prune
from corpusmill._store.settings import PruneSettings

TEXTS = sentences(1500)
CHATS = [
    {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": text[:30]}]}
    for text in TEXTS
]


def attribute_files(folder="corpus"):
    return sorted(Path(folder).glob("attributes/*/*.bin"))


@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.integers(0, 1499), st.integers(1, 600)), min_size=1, max_size=4),
    st.booleans(),
)
def test_its_rows_are_those_of_a_corpus_of_the_kept_documents(bpe, stretches, is_chat):
    records, options = (CHATS, {"chat_template": "chatml"}) if is_chat else (TEXTS, {})
    numbers = sorted(
        {n for first, size in stretches for n in range(first, min(first + size, 1500))}
    )
    corpus = corpus_of(records, bpe, chunk_size="30kB", **options)
    curate(corpus, where=lambda document: document.index in numbers)
    kept, alone = (
        corpusmill.open("kept"),
        corpus_of([records[n] for n in numbers], bpe, "alone", **options),
    )
    assert (texts_of(kept), kept.tokens, kept.spans(-1)) == (
        texts_of(alone),
        alone.tokens,
        alone.spans(-1),
    )
    ours, theirs = (c.rows(64, packing="best-fit", dedupe=True) for c in (kept, alone))
    assert ours.account == theirs.account
    for a, b in zip(ours.shuffled(), theirs.shuffled(), strict=True):
        assert all(np.array_equal(a[name], b[name]) for name in b)


def test_show_export_and_train_take_it_and_the_card_says_what_it_was(bpe, capsys):
    corpus_of(mixed_texts(), bpe)
    options = all_choices()
    result = curate(**options | {"like": Path("good.jsonl").absolute()})
    assert result["dropped"].keys() == {
        "language",
        "min-words",
        "test-overlap",
        "near-duplicate",
        "unlike",
    }
    assert sum(result["dropped"].values()) == len(dropped()) == 195 - result["documents"]
    stored = b"".join(files_in("kept", but=["dropped.jsonl"]).values())
    assert len(stored.replace(bytes(Path.cwd()), b"")) < 1700  # So it holds no tokens.

    assert corpusmill.show("kept")["documents"] == result["documents"]
    first_line = min(set(range(195)) - dropped().keys()) + 1
    assert f"corpus.jsonl, line {first_line}" in capsys.readouterr().out
    corpus_of([text for n, text in enumerate(mixed_texts()) if n not in dropped()], bpe, "alone")
    for name in ("kept", "alone"):
        corpusmill.export(name, "nanogpt", f"{name}-bin", validation_fraction=0, quiet=True)
    assert Path("kept-bin/train.bin").read_bytes() == Path("alone-bin/train.bin").read_bytes()

    train("kept", steps=2)
    corpusmill.export("run", "hf", "model", quiet=True)
    card = Path("model/README.md").read_text()
    assert "--near-duplicates --language en --threshold min-words=50 --like good.jsonl" in card
    assert f"kept {result['documents']} of 195 documents" in card
    assert str(Path.cwd()) not in card


def test_a_run_stays_on_its_selection_and_prune_keeps_what_that_needs(bpe):
    corpus_of(mixed_texts(), bpe)
    curate(near_duplicates=True)
    train("kept", out="unbroken", steps=4, precision="fp32")
    train("kept", steps=2, precision="fp32")
    before = len(attribute_files())
    corpus_of(paragraphs(40, seed=3), bpe)
    curate(near_duplicates=True)
    prune("corpus", PruneSettings())
    train("kept", steps=4, precision="fp32")
    assert weights() == weights("unbroken")
    shutil.rmtree("run")
    shutil.rmtree("unbroken")
    prune("corpus", PruneSettings())
    assert (len(attribute_files()), len(corpusmill.open("kept"))) == (before, 40)
    assert "the selection" in prune("corpus", PruneSettings(older_than=0))["kept"][0]["why"]


def test_it_finds_its_corpus_after_a_move(bpe):
    corpus_of(TEXTS[:10], bpe, "a/corpus")
    curate("a/corpus", "a/kept")
    shutil.move("a", "b")
    assert texts_of(corpusmill.open("b/kept")) == TEXTS[:10]
    shutil.move("b/corpus", "elsewhere")
    assert "run `corpusmill show` on it once" in refusal(corpusmill.open, "b/kept")
    corpusmill.show("elsewhere", quiet=True)
    assert len(corpusmill.open("b/kept")) == 10
    assert "Curate elsewhere with the new choices" in refusal(curate, "b/kept", None)
    flip_a_byte(next(Path("b/kept/versions").glob("*.kept")), 0)
    assert "is missing or altered" in refusal(corpusmill.open, "b/kept")


def test_another_threshold_measures_nothing_and_an_edit_only_its_chunk(bpe):
    texts = mixed_texts()
    corpus_of(texts, bpe, chunk_size="10kB")
    options = all_choices()
    assert curate(**options)["documents_measured"] == len(texts)
    others = {"threshold": "max-hashes=0", "keep": "20%", "similarity": 0.9, "language": "tr,en"}
    assert curate(**options | others)["documents_measured"] == 0
    corpus_of([*texts[:100], "A new one.", *texts[100:]], bpe, chunk_size="10kB")
    del options["like"], options["keep"]
    assert 0 < curate(**options)["documents_measured"] < len(texts) / 3


def test_damaged_attributes_are_measured_again(bpe):
    corpus_of(mixed_texts(), bpe, chunk_size="30kB")
    expected = curate(**all_choices())["fingerprint"]
    files = [*attribute_files(), *Path("corpus/curation").iterdir()]
    for path in files[::2]:
        flip_a_byte(path)
    for path in files[1::2]:
        path.write_bytes(b"")
    assert curate(**all_choices())["fingerprint"] == expected
    assert curate(**all_choices())["documents_measured"] == 0


def test_a_read_only_corpus_has_its_attributes_in_the_cache(bpe, monkeypatch):
    corpus_of(mixed_texts(), bpe)
    atomic_write = attributes.atomic_write

    def refusing(path):
        if path.is_relative_to(Path("corpus").absolute()):
            raise OSError(errno.EROFS, "Read-only file system")
        return atomic_write(path)

    monkeypatch.setattr(attributes, "atomic_write", refusing)
    assert curate(near_duplicates=True)["documents_measured"] == 195
    assert curate(near_duplicates=True)["documents_measured"] == 0


@pytest.mark.parametrize("name", ["plain", "marked", "pairs"])
def test_corpora_of_the_first_release(name):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1" / name, "corpus")
    assert curate(out=None)["languages"]
    result = curate(near_duplicates=True, where=lambda document: document.index != 0)
    assert corpusmill.show("kept", quiet=True)["account"]["stored"] == result["tokens"]


@pytest.mark.medium
def test_the_same_selection_for_any_workers_or_chunks_and_after_kills(bpe):
    texts = [*mixed_texts(), *paragraphs(600, seed=4)]
    corpus_of(texts, bpe)
    options = all_choices() | {"rules": True}
    expected = curate(out="unbroken", **options)
    corpusmill.prepare("corpus.jsonl", bpe, "small", chunk_size="4kB", workers=1, quiet=True)
    command = ["curate", "small", "--out", "kept", "--workers", 2, "--json", *as_flags(options)]

    def kill_after(files):
        process = start(*command)
        assert wait_for(
            lambda: len(attribute_files("small")) >= files, lambda: process.poll() is None
        )
        kill(process)

    kill_after(1)
    kill_after(80)
    result = json.loads(cli(*command).stdout)
    assert 0 < result["documents_measured"] < len(texts)
    assert result["fingerprint"] == expected["fingerprint"]
    assert dropped() == dropped("unbroken")


@pytest.mark.medium
def test_pretrain_takes_the_same_choices_and_mends_a_lost_selection(bpe):
    write_jsonl("in.jsonl", mixed_texts())
    options = options_for("gpt2", tokenizer=bpe, precision="fp32", workers=1) | all_choices()
    corpusmill.pretrain("in.jsonl", "gpt2", "unbroken", steps=4, **options)
    corpusmill.pretrain("in.jsonl", "gpt2", "first", steps=2, **options)
    expected = curate("first/corpus", **all_choices())["fingerprint"]
    assert corpusmill.open("first/selection").fingerprint == expected
    shutil.move("first", "run")
    other = options | {"keep": "50%"}
    assert "began with --keep 60%" in refusal(
        corpusmill.pretrain, "in.jsonl", "gpt2", "run", **other
    )
    shutil.rmtree("run/selection")
    corpusmill.pretrain("in.jsonl", "gpt2", "run", steps=4, **options)
    assert weights() == weights("unbroken")


def test_a_lost_selection_of_the_first_release_is_made_again_as_it_was(bpe):
    """That release joined chains, and compared chats by all of their text."""
    words, (system, *answers) = " ".join(paragraphs(3)).split(), paragraphs(3, 300, seed=1)
    turns = [
        (("user", "Go on."), ("assistant", " ".join(words[n:][:100]))) for n in range(0, 99, 3)
    ]
    turns += [(("system", system), ("user", "Go on."), ("assistant", x[:50])) for x in answers]
    chats = [{"messages": [{"role": r, "content": text} for r, text in each]} for each in turns]
    corpus = corpus_of(chats, bpe, chat_template="chatml")._documents
    arguments = CurateSettings(near_duplicates=True), None, LocalExecutor(), SilentConsole()
    then, today = (
        select(corpus, *arguments, read=ReadSettings(), job=JobSettings(), is_first_revision=is_old)
        for is_old in (True, False)
    )
    assert then.documents == 2 < 6 < today.documents


def test_pretrains_mistakes_come_before_any_work():
    write_jsonl("in.jsonl", mixed_texts())
    options = options_for("gpt2", vocab_size=300, steps=1)
    for mistake in ("exclude", "language"):
        given = options | {mistake: "absent"}
        assert "absent" in refusal(corpusmill.pretrain, "in.jsonl", "gpt2", "run", **given)
    assert not Path("run").exists()


def test_a_runs_own_selection_is_not_replaced(bpe, run_of):
    shutil.copytree(run_of("gpt2"), "run")
    corpus_of(TEXTS[:10], bpe)
    assert "belongs to the run" in refusal(curate, out="run/selection")
