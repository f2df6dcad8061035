"""Training jobs, under the real sagemaker-training toolkit."""

import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import transformers
from containers import TOOLKIT, Host, copy, example_hyperparameters
from ranks import free_port
from support import COMMAND, ROOT, chunks_in, cli, files_in, refusal, sentences, write_jsonl
from training import checkpoints, metrics, weights

import corpusmill
from corpusmill._integrations.sagemaker.container import TrainingContainer

TWO = ("127.0.0.1", "127.0.0.2")
IN_THE_TOOLKIT = {"SAGEMAKER_TRAINING_MODULE": "corpusmill:sagemaker", "SM_NUM_GPUS": "0"}
TINY = {"model": "gpt2", "size": "tiny", "seq_len": 32, "batch_size": 2, "steps": 3}


@pytest.fixture
def start(dummy_aws):
    started, port = [], free_port()

    def start(host, command=TOOLKIT, variables=IN_THE_TOOLKIT):
        started.append(host)
        return host.start(command, dummy_aws | {"SM_MASTER_PORT": str(port)} | variables)

    yield start
    for host in started:
        host.kill()


@pytest.fixture
def patents():
    Path("patents").mkdir()
    shutil.copy(ROOT / "examples" / "patents" / "patents.json", "patents")
    return {"train": "patents"}


@pytest.mark.sagemaker
@pytest.mark.parametrize("hosts", [TWO[:1], pytest.param(TWO, marks=pytest.mark.thorough)])
def test_the_example_is_stopped_on_two_hosts_and_goes_on(start, patents, small_gpt2, hosts):
    options = example_hyperparameters(init=small_gpt2, precision="fp32", steps=10**6)
    options["eval_every"] = 1000  # Each best step would be saved, and hide the save at the stop.
    first = [start(Host(f"first-{n}", options, patents, TWO, n)) for n in range(2)]
    first[0].wait_for_step(3)
    for host in first:
        os.killpg(host.process.pid, signal.SIGTERM)
    for host in first:
        host.ends_with(143)
        assert not [*host.failure.parent.iterdir(), *host.model.iterdir()]
        copy(host.run.parent, "s3")  # Where both wrote a file, the second host's stays.
    done = metrics("s3/run")
    assert [path.name for path in checkpoints("s3/run")] == [f"step-{len(done):08d}"]
    assert ["Tokenized" in host.log for host in first] == [True, False]
    in_part = Path(f"s3/run/checkpoints/step-{len(done) + 1:08d}")
    in_part.mkdir()
    shutil.copy("s3/run/corpusmill-run.json", in_part)

    options["steps"] = 2 * len(done)
    changed = options | {"ranks_per_host": 2 // len(hosts)}
    second = [Host(f"second-{n}", changed, patents, hosts, n) for n in range(len(hosts))]
    for host in second:
        copy("s3", host.run.parent)
    chunks = {path: path.stat().st_ino for h in second for path in chunks_in(h.run / "corpus")}
    assert len(chunks) == len(hosts)
    for host in list(map(start, second)):
        host.ends_with(0)
        assert (host.base / "output" / "success").exists()
        assert "Tokenized" not in host.log
    assert {path: path.stat().st_ino for path in chunks} == chunks
    assert "tensor" in second[0].log
    assert metrics(second[0].run)[: len(done)] == done

    alone = {name.replace("-", "_"): value for name, value in options.items()}
    corpusmill.pretrain("patents", out="alone", quiet=True, **alone | {"parallel": None})
    ours, expected = ([line["loss"] for line in metrics(run)] for run in (second[0].run, "alone"))
    assert ours == pytest.approx(expected, abs=1e-4)
    assert [bool(files_in(host.model)) for host in second] == [True, False][: len(hosts)]
    generate = transformers.pipeline("text-generation", second[0].model.as_posix(), device="cpu")
    assert generate("Kettle<|sep|>", max_new_tokens=2)


@pytest.mark.thorough
def test_a_chunk_that_did_not_reach_s3_is_made_again_once(start):
    channels = {"train": write_jsonl("text/a.jsonl", sentences(200)).parent}
    options = TINY | {"vocab_size": 300, "chunk_size": "4kB"}
    start(first := Host("first", options, channels)).ends_with(0)
    lost, *kept = chunks_in(first.run / "corpus")
    lost.unlink()
    second = [Host(f"second-{n}", options | {"steps": 9}, channels, TWO, n) for n in range(2)]
    for host in second:
        copy(first.run.parent, host.run.parent)
    for host in list(map(start, second)):
        host.ends_with(0)
        assert len(chunks_in(host.run / "corpus")) == len(kept) + 1 > 2
    assert f"1 of {len(kept) + 1} chunks to do" in second[0].log
    assert "Tokenized" not in second[1].log
    # The third step was the decay, and a longer run goes on from before that.
    assert metrics(second[0].run)[:2] == metrics(first.run)[:2]
    assert metrics(second[0].run)[2]["lr"] > metrics(first.run)[2]["lr"]
    assert len(metrics(second[0].run)) == 9


@pytest.mark.sagemaker
def test_an_entry_script_trains_on_a_corpus_that_cannot_be_written_to(start, corpus_path):
    """SDK 2 starts a job with each value in JSON, and with settings of its own among them."""
    given = TINY | {"sagemaker_program": "entry.py", "_tuning_objective_metric": "loss"}
    channels = {"training": corpus_path, "test": corpus_path}
    host = Host("ml", {name: json.dumps(value) for name, value in given.items()}, channels)
    (host.base / "code" / "entry.py").write_text("import corpusmill\ncorpusmill.sagemaker()\n")
    channel = host.base / "input" / "data" / "training"
    for name in ("plans", "runs"):  # Permissions would not hold root back.
        shutil.rmtree(channel / name, ignore_errors=True)
        (channel / name).touch()
    start(host, variables={}).ends_with(0)
    assert "data/test is not used" in host.log
    corpusmill.train(corpus_path, out="alone", quiet=True, **TINY)
    assert (host.model / "model.safetensors").read_bytes() == weights("alone")


@pytest.mark.sagemaker
def test_without_a_checkpoint_folder_a_stopped_job_leaves_its_run_as_the_model(start, corpus_path):
    stopped = Host("stopped", TINY | {"steps": 10**6}, {"train": corpus_path})
    finished = Host("finished", TINY, {"train": corpus_path})
    for host in (stopped, finished):
        host.run.parent.rmdir()
        start(host, [*COMMAND, "sagemaker"], {})
    finished.ends_with(0)
    assert (finished.model / "model.safetensors").exists()
    assert not (finished.model / "run").exists()
    stopped.wait_for(lambda: list(stopped.base.rglob("metrics.jsonl")))
    stopped.run = next(stopped.base.rglob("metrics.jsonl")).parent
    stopped.wait_for_step(3)
    stopped.process.terminate()
    stopped.ends_with(143)
    copy(stopped.model, "s3")
    assert corpusmill.sample("s3/run", "A", tokens=1, quiet=True)["step"] >= 3


@pytest.mark.sagemaker
def test_a_mistake_becomes_the_failure_reason(start, patents):
    host = start(Host("ml", TINY | {"learning-rate": 1, "seq_length": 8}, patents))
    host.ends_with(1)
    assert host.failure.read_text().startswith("There is no option learning_rate.")

    host = start(
        Host("own image", TINY | {"text-key": "body"}, patents),
        [*COMMAND, "sagemaker", "train"],
        {},
    )
    host.ends_with(2)  # A rank finds this mistake.
    assert "there is no field" in host.failure.read_text()
    assert f"Error: {host.failure.read_text()}" in host.log
    assert "Traceback" not in host.log


@pytest.mark.sagemaker
def test_a_killed_rank_ends_the_job(start, corpus_path):
    host = start(Host("ml", TINY | {"ranks_per_host": 2}, {"train": corpus_path}))

    def ranks():
        children = psutil.Process(host.process.pid).children()
        return [child for child in children if os.getsid(child.pid) == child.pid]

    host.wait_for(lambda: len(ranks()) == 2)
    victim, other = ranks()
    victim.kill()
    host.ends_with(1)
    assert "was killed, most likely for want of memory" in host.failure.read_text()
    assert not other.is_running()


@pytest.mark.parametrize(
    ("options", "channels", "how", "message"),
    [
        ({"lr": "fast"}, ["train"], {}, "--lr cannot be fast"),
        ({"ranks_per_host": 0}, ["train"], {}, "--ranks-per-host cannot be 0"),
        ({"out": "/tmp"}, ["train"], {}, "`out` has no use here"),
        ({"template": "{a}"}, ["train"], {}, "`template` is for raw text"),
        ({}, ["code"], {}, "This job has no channel"),
        ({}, ["books", "web"], {}, "This job has the channels books, web"),
        ({}, ["train"], {"TrainingInputMode": "Pipe"}, "is a pipe"),
        ({}, ["train"], {"S3DistributionType": "ShardedByS3Key"}, "Make it FullyReplicated"),
    ],
)
def test_what_is_refused_at_once(monkeypatch, corpus_path, options, channels, how, message):
    host = Host("ml", TINY | options, dict.fromkeys(channels, corpus_path), TWO, **how)
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(host.base))
    monkeypatch.setattr("corpusmill._base.workers.spawn", None)
    assert message in refusal(corpusmill.sagemaker)
    assert message in host.failure.read_text()


def test_a_second_launcher_is_refused(monkeypatch, corpus_path):
    host = Host("ml", TINY, {"train": corpus_path})
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(host.base))
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "Leave `distributed`" in refusal(corpusmill.sagemaker)


@pytest.mark.medium
def test_outside_a_container():
    done = cli("sagemaker", status=2, env=os.environ | {"SAGEMAKER_BASE_DIR": "nowhere"})
    assert "no SageMaker training container" in done.stderr


def test_the_variables_are_enough(monkeypatch, tmp_path):
    given = {"template": "It's {a}", "add-token": '["<a>", "<b>"]', "text_key": "1.50", "steps": 2}
    for name, value in {
        "SM_MODEL_DIR": tmp_path / "model",
        "SM_CHANNEL_BOOKS": write_jsonl(tmp_path / "books" / "a.jsonl", ["a"]).parent,
        "SM_CHANNEL_SM_DRIVERS": tmp_path,
        "SM_HOSTS": '["algo-2", "algo-1"]',
        "SM_CURRENT_HOST": "algo-2",
        "SM_HPS": json.dumps(given),
    }.items():
        monkeypatch.setenv(name, str(value))
    container = TrainingContainer()
    assert container.data() == (tmp_path / "books", [])
    assert container.hosts() == (["algo-1", "algo-2"], 1)
    assert container.checkpoints == tmp_path / "checkpoints"
    expected = {"template": "It's {a}", "add_token": ["<a>", "<b>"], "text_key": "1.50", "steps": 2}
    assert container.hyperparameters() == expected
    monkeypatch.setenv("SM_HPS", "{'steps': 2}")
    assert "SM_HPS is not as SageMaker writes it" in refusal(container.hyperparameters)


@pytest.mark.sagemaker
def test_gpus_that_torch_cannot_use_end_the_job(monkeypatch, corpus_path):
    host = Host("ml", TINY, {"train": corpus_path})
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(host.base))
    monkeypatch.setenv("SM_NUM_GPUS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--device cuda" in refusal(corpusmill.sagemaker)
