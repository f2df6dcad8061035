"""Helpers for the tests of training."""

import json
import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path

import corpusmill

FAMILIES = ["gpt2", "llama", "bert", "roberta", "modernbert", "longformer", "bigbird"]
LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}


def options_for(model, **options):
    seq_len = 192 if model == "bigbird" else 96 if model == "longformer" else 48
    return {"size": "tiny", "seq_len": seq_len, "batch_size": 4, "quiet": True} | options


def train(corpus, model="gpt2", out="run", **options):
    return corpusmill.train(corpus, model, out, **options_for(model, **options))


def weights(run="run"):
    return Path(run, "model", "model.safetensors").read_bytes()


def metrics(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def losses(run="run"):
    return [(line["step"], line["loss"], line["lr"]) for line in metrics(run)]


def checkpoints(run="run"):
    return sorted(Path(run).glob("checkpoints/step-????????"))


def steps_logged(run="run"):
    try:
        return Path(run, "metrics.jsonl").read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0


def in_a_process(function, *args, **kwargs):
    """A real process that can be killed, forked from one that has paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    models = ["gpt2", "bert", "llama", "longformer", "big_bird"]
    context.set_forkserver_preload(
        ["corpusmill._pretrain", "torch._dynamo", "torch.distributed.fsdp"]
        + [f"transformers.models.{name}.modeling_{name}" for name in models]
    )
    process = context.Process(target=function, args=args, kwargs=kwargs, daemon=True)
    process.start()
    return process


class Job:
    """Ranks as torchrun would start them, but forked, and with no agent to end the survivors.

    Each calls `work` in its folder. `machines` gives the ranks a machine each, with that folder.
    """

    def __init__(self, work, *args, ranks=2, machines=None, **kwargs):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._notes = Path(tempfile.mkdtemp(dir="."), "rank").absolute()
        self.processes = []
        for rank in range(ranks):
            names = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": 0 if machines else rank}
            names |= LOOPBACK | {"MASTER_PORT": port, "OMP_NUM_THREADS": 1}
            folder = os.path.abspath(machines[rank] if machines else ".")
            environment = os.environ | {name: str(value) for name, value in names.items()}
            notes = f"{self._notes}-{rank}"
            self.processes.append(
                in_a_process(_as_a_rank, environment, folder, notes, work, args, kwargs)
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.join()

    def is_running(self):
        return all(process.is_alive() for process in self.processes)

    def said(self, rank):
        return Path(f"{self._notes}-{rank}.log").read_text()

    def status(self, rank):
        self.processes[rank].join(240)
        assert self.processes[rank].exitcode is not None, "the rank hangs"
        return self.processes[rank].exitcode

    def results(self):
        with self:
            ranks = range(len(self.processes))
            assert not any(map(self.status, ranks)), "\n".join(map(self.said, ranks))
            return [json.loads(Path(f"{self._notes}-{rank}.json").read_text()) for rank in ranks]


def _as_a_rank(environment, folder, notes, work, args, kwargs):
    os.environ.update(environment)
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    os.dup2(os.open(f"{notes}.log", os.O_WRONLY | os.O_CREAT), 2)
    Path(f"{notes}.json").write_text(json.dumps(work(*args, **kwargs)))
