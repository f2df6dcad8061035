"""One host's part of a training job: it starts the ranks, and hands SageMaker the model."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from corpusmill._base import machine
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors, require
from corpusmill._base.ownership import CORPUS_MARKER
from corpusmill._base.settings import PositiveInt, Settings, about, parse, settings_of
from corpusmill._integrations.sagemaker.container import TrainingContainer
from corpusmill._integrations.sagemaker.ranks import RankTask, StoppedError, supervise
from corpusmill._parallel.launch import launch
from corpusmill._pretrain.settings import PretrainOptions
from corpusmill._train.settings import TrainOptions

_DEFAULT_PORT = "7777"  # SDK 3 uses the same.


class HostSettings(Settings, frozen=True, kw_only=True):
    """The hyperparameters that exist only on SageMaker."""

    ranks_per_host: Annotated[PositiveInt | None, about("By default one a GPU.")] = None
    checkpoint_dir: Annotated[str | None, about("The job's local_path, if not the usual.")] = None


class JobOptions(PretrainOptions, frozen=True, kw_only=True):
    """All the hyperparameters."""

    host: HostSettings


def sagemaker() -> dict[str, Any]:
    """Run the training job of this SageMaker container. SIGTERM saves, and ends the process."""
    container = TrainingContainer()
    try:
        with explain_os_errors(container.model):
            return _run(container, Console())
    except CorpusmillError as error:
        container.report_failure(str(error))
        raise
    except StoppedError:
        sys.stdout.flush()
        # The signal itself cannot end a container's first process, and the toolkit would turn
        # SystemExit into status 0, which says that the job is complete.
        os._exit(128 + signal.SIGTERM)


def _run(container: TrainingContainer, console: Console) -> dict[str, Any]:
    if launch():
        raise CorpusmillError(
            "This was started by torchrun (RANK is set), and corpusmill starts its ranks itself. "
            "Leave `distributed` or `distribution` out of the job."
        )
    options = container.hyperparameters()
    # Mistakes are found here, and not by every rank after it has loaded torch.
    settings = parse(JobOptions, options | {"out": "run"}).host
    options = {k: v for k, v in options.items() if k not in HostSettings.__struct_fields__}
    data, other_folders = container.data()
    is_corpus = (data / CORPUS_MARKER).exists()
    _refuse_unused(options, data, is_corpus)
    for folder in other_folders:
        if not any(folder in str(value) for value in options.values()):
            console.warn(f"{folder} is not used. The validation rows are held out of {data}.")
    checkpoints = Path(settings.checkpoint_dir or container.checkpoints)
    has_checkpoint_folder = checkpoints.is_dir()
    # Without one, the model's folder is all that SageMaker keeps of a job that is stopped.
    run = (checkpoints if has_checkpoint_folder else container.model) / "run"
    if not has_checkpoint_folder:
        console.say(f"There is no {checkpoints}, so the run lies in {run} until it is finished.")
    if os.environ.get("SM_NUM_GPUS", "").lstrip("0").isdecimal():
        options.setdefault("device", "cuda")  # If torch cannot use them, the job must not go on.
    environments = _rank_environments(container, settings.ranks_per_host or _count_gpus() or 1)
    options["out"] = str(run)
    if environments[0]["WORLD_SIZE"] != "1":
        options.setdefault("parallel", "ddp")
    result = supervise([RankTask(str(data), is_corpus, options, env) for env in environments])
    if result["model"] and environments[0]["RANK"] == "0":
        shutil.copytree(result["model"], container.model, dirs_exist_ok=True)
        console.say(f"The model is in {container.model}.")
        result["model"] = str(container.model)
    if result["model"] and not has_checkpoint_folder:
        shutil.rmtree(run, ignore_errors=True)
    return result


def _refuse_unused(options: dict[str, Any], data: Path, is_corpus: bool) -> None:
    if "out" in options:
        raise CorpusmillError(
            "The hyperparameter `out` has no use here: the run lies among the job's checkpoints, "
            "and the model goes to its output. Leave it out."
        )
    train_names = {name for setting in settings_of(TrainOptions) for name in setting.names}
    unused = options.keys() - train_names
    if is_corpus and unused:
        raise CorpusmillError(
            f"The hyperparameter `{min(unused)}` is for raw text, and {data} is a prepared corpus. "
            "Leave it out."
        )


def _count_gpus() -> int:
    count = os.environ.get("SM_NUM_GPUS", "")
    if count.isdecimal():
        return int(count)
    return int(require("torch", "train", "Training").cuda.device_count())


def _rank_environments(container: TrainingContainer, count: int) -> list[dict[str, str]]:
    """Return the variables that torchrun would set for each of this host's `count` ranks."""
    hosts, host_index = container.hosts()
    defaults = {"OMP_NUM_THREADS": str(max(1, machine.cores() // count))}
    if interface := container.interface():
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    shared = {name: value for name, value in defaults.items() if name not in os.environ} | {
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": os.environ.get("SM_MASTER_PORT") or _DEFAULT_PORT,
        "WORLD_SIZE": str(len(hosts) * count),
        "LOCAL_WORLD_SIZE": str(count),
    }
    first_rank = host_index * count
    return [shared | {"RANK": str(first_rank + n), "LOCAL_RANK": str(n)} for n in range(count)]
