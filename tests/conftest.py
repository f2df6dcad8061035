import functools
import gc
import json
import os
import socket
import sys

import forks
import pytest
from hypothesis import HealthCheck, settings
from support import SHARED, prepare, prose, write_jsonl

pytest_plugins = ["tiers", "watchdog"]

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
# The suite runs a process a core, and equal weights need equal threads.
os.environ |= {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "2"}
forks.SERVER_ENVIRONMENT |= os.environ
# jsonschema, which notebooks and Ray import, can do without this and its seconds of start-up.
sys.modules["rfc3987_syntax"] = None
gc.set_threshold(100_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_runtest_logstart():
    """Hide the libraries' many objects from the collector, which would walk them in each test."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _cache_of_shared_fixtures(tmp_path_factory):
    os.environ["CORPUSMILL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _in_a_folder_with_its_own_cache(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CORPUSMILL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def prose_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("prose") / "prose.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in prose()))
    return path


def _trained(kind, vocab_size):
    @pytest.fixture(scope="session", name=kind)
    def folder(tmp_path_factory, prose_file):
        import corpusmill

        out = tmp_path_factory.mktemp(kind)
        corpusmill.train_tokenizer(prose_file, out, kind=kind, vocab_size=vocab_size, quiet=True)
        return out

    return folder


bpe, wordpiece, unigram = (_trained(kind, 600) for kind in ("bpe", "wordpiece", "unigram"))


@pytest.fixture(scope="session")
def corpus_path(tmp_path_factory, prose_file, bpe):
    """Python's documentation under a small byte-level BPE that suits every model family."""
    import corpusmill

    out = tmp_path_factory.mktemp("corpus")
    return corpusmill.prepare(prose_file, bpe, out, quiet=True).path


@pytest.fixture(scope="session")
def short_corpus(tmp_path_factory, bpe):
    """An eighth of that, for tests of many runs. Each fresh model begins by counting its tokens."""
    folder = tmp_path_factory.mktemp("short")
    return prepare(write_jsonl(folder / "in.jsonl", prose()[:100]), bpe, folder / "corpus").path


@pytest.fixture(scope="session")
def wide_corpus(tmp_path_factory, prose_file):
    """That eighth under a vocabulary so large that a fresh model samples its softmax."""
    import corpusmill

    folder = tmp_path_factory.mktemp("wide")
    corpusmill.train_tokenizer(prose_file, folder / "tokenizer", vocab_size=4200, quiet=True)
    text = write_jsonl(folder / "in.jsonl", prose()[:100])
    return prepare(text, str(folder / "tokenizer"), folder / "corpus").path


@pytest.fixture(scope="session")
def small_gpt2(tmp_path_factory, corpus_path):
    """A Hugging Face folder to stand in for the published one."""
    import corpusmill

    options = {"size": "tiny", "seq_len": 1024, "batch_size": 1, "steps": 1, "quiet": True}
    out = tmp_path_factory.mktemp("gpt2")
    return corpusmill.train(corpus_path, "gpt2", out, **options)["model"]


@pytest.fixture(scope="session")
def run_of(tmp_path_factory, corpus_path):
    """Gives a finished run of any family. Tests share it, so they copy it before they write."""
    import torch
    from training import train

    @functools.cache
    def run(family, has_gpu, **options):
        out = tmp_path_factory.mktemp(family)
        train(corpus_path, family, out, steps=3, checkpoint_every=2, precision="fp32", **options)
        return out

    # What was trained on a stand-in GPU is not for the other tests.
    return lambda family, **options: run(family, torch.cuda.is_available(), **options)


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the shared corpora are not beside this checkout")
    return SHARED


@pytest.fixture
def dummy_aws():
    """Variables that keep AWS's clients on this machine, at a port of ours that answers nothing."""
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy")
        yield keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}


@pytest.fixture
def forbid_tokenizing(monkeypatch):
    """Once called, any engine raises, and so does making a task for a worker."""

    def refuse(*args, **kwargs):
        raise AssertionError("something was tokenized")

    def forbid():
        from corpusmill._tokenize import engines

        for engine in (engines.Reference, engines.Gigatoken, engines.Nanotoken):
            monkeypatch.setattr(engine, "encode", refuse)
        monkeypatch.setattr("corpusmill._prepare.worker.ChunkTask.of", refuse)

    return forbid


@pytest.fixture
def first_cuts(monkeypatch):
    """Rows are cut as in a run whose recipe lacks `careful_cuts`, as the stored plans were."""
    from corpusmill._rows.dataset import RowDataset

    lay_out = functools.partialmethod(RowDataset.__init__, careful_cuts=False)
    monkeypatch.setattr(RowDataset, "__init__", lay_out)


@pytest.fixture(scope="session")
def s3_server():
    from stand_in_s3 import Server

    with Server() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    """With the empty bucket `texts`."""
    s3_server.reset()
    return s3_server


@pytest.fixture(params=["T4", "H100"])
def gpu(request):
    """A stand-in for each GPU in turn. Mark the test `stand_in_gpu`."""
    import stand_in_gpu

    with stand_in_gpu.watched(getattr(stand_in_gpu, request.param)) as gpu:
        yield gpu


@pytest.fixture
def t4():
    """The same for a T4 alone."""
    import stand_in_gpu

    with stand_in_gpu.watched(stand_in_gpu.T4) as gpu:
        yield gpu
