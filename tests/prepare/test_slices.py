"""Preparing slices of an input, as `pretrain` does for a run that cannot use all of it."""

import gzip
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import sentences, settle, texts_of, write_jsonl

import corpusmill
from corpusmill._base.console import SilentConsole
from corpusmill._base.executor import LocalExecutor
from corpusmill._prepare import assembly, estimate
from corpusmill._prepare.command import ensure_corpus, likely_tokens
from corpusmill._prepare.request import CorpusSpec
from corpusmill._prepare.settings import JobSettings
from corpusmill._read import splitting
from corpusmill._read.settings import ReadSettings
from corpusmill._read.slices import Slice
from corpusmill._shape.settings import ShapeSettings
from corpusmill._store.documents import Documents

TEXTS = sentences(6000)
FIRST = ["12", "20", "24", "36", "39", "45"]


@pytest.fixture
def spec(bpe):
    job = JobSettings(workers=1, chunk_size=20_000)
    parts = {"shape": ShapeSettings(), "read": ReadSettings(), "job": job}
    return CorpusSpec(inputs=["text"], out="corpus", tokenizer=str(bpe), **parts)


def make(spec, *ends, seed=1, **changes):
    """Prepare the slices that end so, and return what the last call gives."""
    before = None
    for low, high in zip((0, *ends), ends, strict=False):
        own = replace(spec, slice=Slice(seed, low, high), before=before, **changes)
        prepared = ensure_corpus(own, LocalExecutor(), SilentConsole())
        before = prepared.manifest
    return prepared


def test_slices_share_out_the_records_and_count_the_rest(spec):
    write_jsonl("text/large.jsonl", TEXTS[:5900])
    for number in range(5900, 6000):
        write_jsonl(f"text/small/{number}.jsonl", [TEXTS[number]])
    ends, earlier = (0.1, 0.35, 1.0), []
    for count in (1, 2, 3):
        _, manifest, report = make(spec, *ends[:count])
        texts = texts_of(corpusmill.open("corpus"))
        assert texts[: len(earlier)] == earlier
        assert report["documents_tokenized"] == len(texts) - len(earlier)
        assert (len(texts) + manifest.unsampled, report["files"]) == (6000, 101)
        earlier = texts
    assert sorted(texts) == sorted(TEXTS)


def test_every_tenth_of_every_file_gives_its_share_and_documents_keep_their_lines(spec):
    write_jsonl("text/a.jsonl", TEXTS[:2000])
    write_jsonl("text/b.jsonl", TEXTS[2000:])
    documents = Documents(*make(spec, 0.3)[:2])
    origins = [documents.origin(index) for index in range(len(documents))]
    numbers = [o.number - 1 + 2000 * o.file.endswith("b.jsonl") for o in origins]
    assert [TEXTS[number] for number in numbers] == texts_of(corpusmill.open("corpus"))
    counts = Counter(number // 200 for number in numbers)
    assert all(abs(counts[part] - 60) < 4 * math.sqrt(200 * 0.3 * 0.7) for part in range(30))


def test_content_and_seed_alone_decide_a_slice(spec):
    write_jsonl("text/a.jsonl", TEXTS)
    first = make(spec, 0.2).manifest
    # Stored runs need the same records again, to mend their corpora and to take more.
    assert [text.split()[0] for text in texts_of(corpusmill.open("corpus"))[:6]] == FIRST
    for number, part in enumerate((TEXTS[:10], TEXTS[10:4000], TEXTS[4000:])):
        plain = write_jsonl("plain.jsonl", part).read_bytes()
        Path("other").mkdir(exist_ok=True)
        Path(f"other/{number}.jsonl.gz").write_bytes(gzip.compress(plain))
    other = make(spec, 0.2, inputs=["other"], out="second", job=JobSettings(workers=1)).manifest
    assert (other.fingerprint, other.unsampled) == (first.fingerprint, first.unsampled)
    assert make(spec, 0.2, seed=2, out="third").manifest.fingerprint != first.fingerprint


@pytest.mark.parametrize("stop_at", [2, 3, 6])
def test_a_stopped_slice_reads_on_from_where_it_was_and_counts_right(spec, monkeypatch, stop_at):
    monkeypatch.setattr(splitting, "BLOCK_SIZE", 70_000)
    monkeypatch.setattr(assembly, "_SAVE_COST", 0)
    write_jsonl("text/a.jsonl", TEXTS)
    settle()
    make(spec, 0.1)
    save, saves, of, read = assembly.Assembly.save_progress, set(), Slice.of, []

    def stop(self):
        save(self)
        saves.add(sum(len(group.entries) for group in self.file_groups))
        if stop_at in saves:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(assembly.Assembly, "save_progress", stop)
        make(spec, 0.1, 0.6)
    with monkeypatch.context() as patch:
        patch.setattr(Slice, "of", lambda self, block: read.append(len(block)) or of(self, block))
        resumed = make(spec, 0.1, 0.6).manifest
    assert 0 < sum(read) < 5500
    assert resumed == make(spec, 0.1, 0.6, out="unbroken").manifest


def test_a_record_that_cannot_be_read_is_counted_once_in_the_first_slice(spec):
    write_jsonl("text/a.jsonl", [*TEXTS[:500], "long " * 1000])
    changes = {"read": ReadSettings(max_record_size=2000), "job": JobSettings(on_error="skip")}
    assert make(spec, 0.01, **changes).report["skipped"] == {"too-large": 1}
    assert make(spec, 0.01, 1.0, **changes).report["skipped"] == {"too-large": 1}


@pytest.mark.parametrize("kind", ["plain", "gzip", "parquet", "small files"])
def test_the_tokens_of_an_input_are_guessed_from_a_part_of_it(spec, monkeypatch, kind):
    monkeypatch.setattr(estimate, "_HEAD", 3_000_000)
    texts = sentences(3000 if kind == "small files" else 80_000)
    path = write_jsonl("text/a.jsonl", texts)
    if kind == "gzip":
        Path("text/a.jsonl.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    elif kind == "parquet":
        pq.write_table(pa.table({"text": texts}), "text/a.parquet", row_group_size=40_000)
    elif kind == "small files":
        for number, part in enumerate(np.array_split(texts, 600)):
            write_jsonl(f"text/{number}.jsonl", part.tolist())
    if kind != "plain":
        path.unlink()
    guess = likely_tokens(spec, SilentConsole())
    assert not Path("corpus").exists()
    whole = replace(spec, job=JobSettings(workers=1))
    tokens = ensure_corpus(whole, LocalExecutor(), SilentConsole()).manifest.tokens
    assert guess == pytest.approx(tokens, rel=0.3)
