"""SageMaker's training containers, as folders and processes on this machine."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import yaml
from support import ROOT, wait_for
from training import steps_logged

EXAMPLE = ROOT / "examples" / "sagemaker"
TOOLKIT = [sys.executable, "-m", "sagemaker_training.cli.train"]


def example_hyperparameters(**changes):
    return yaml.safe_load((EXAMPLE / "hyperparameters.yaml").read_text()) | changes


class Host:
    """One host, whose /opt/ml is `base`. Its cache and its files' times are new, as on AWS."""

    def __init__(self, base, hyperparameters, channels, hosts=("127.0.0.1",), number=0, **how):
        self.base = base = Path(base).absolute()
        self.run, self.model = base / "checkpoints" / "run", base / "model"
        self.failure, self.process = base / "output" / "failure", None
        for folder in ("input/config", "model", "output", "checkpoints", "code"):
            (base / folder).mkdir(parents=True)
        for name, folder in channels.items():
            copy(folder, base / "input" / "data" / name)
        as_text = {
            k: v if isinstance(v, str) else json.dumps(v) for k, v in hyperparameters.items()
        }
        resources = {
            "current_host": hosts[number],
            "hosts": hosts,
            "current_instance_type": "local",
        }
        for name, content in {
            "hyperparameters": as_text,
            "inputdataconfig": dict.fromkeys(channels, {"TrainingInputMode": "File"} | how),
            "resourceconfig": resources | {"network_interface_name": "lo"},
        }.items():
            (base / "input" / "config" / f"{name}.json").write_text(json.dumps(content))

    def start(self, command, variables):
        paths = {"SAGEMAKER_BASE_DIR": str(self.base), "CORPUSMILL_CACHE": str(self.base / "cache")}
        with (self.base / "log").open("w") as log:
            pipes = {"stdout": log, "stderr": log, "start_new_session": True}
            self.process = subprocess.Popen(command, env=os.environ | paths | variables, **pipes)
        return self

    @property
    def log(self):
        return (self.base / "log").read_text()

    def wait_for(self, condition):
        assert wait_for(condition, lambda: self.process.poll() is None), self.log

    def wait_for_step(self, step):
        self.wait_for(lambda: steps_logged(self.run) >= step)

    def ends_with(self, status):
        assert self.process.wait(240) == status, self.log

    def kill(self):
        if self.process and self.process.poll() is None:
            parent = psutil.Process(self.process.pid)
            for process in [*parent.children(recursive=True), parent]:
                with suppress(psutil.Error):
                    process.kill()
            self.process.wait()


def copy(source, target):
    """Copy as S3 does, which keeps only contents and names."""
    shutil.copytree(source, target, copy_function=shutil.copyfile, dirs_exist_ok=True)
