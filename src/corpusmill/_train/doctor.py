"""`doctor`: the trials that a long run would make here, and the speed that it would reach."""

import platform
from typing import Any

import msgspec
import torch
import transformers

from corpusmill._base import machine
from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.text_tables import aligned
from corpusmill._base.units import format_size
from corpusmill._device import devices
from corpusmill._model import configs
from corpusmill._model.building import silence_transformers
from corpusmill._model.families import FAMILIES, family_of
from corpusmill._model.operations import operations_per_token
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.shards import count_parameters
from corpusmill._parallel.strategy import Strategy
from corpusmill._train import defaults
from corpusmill._train.autotune.build import build_trainer, time_a_step
from corpusmill._train.autotune.trials import Verdict, trial_rows
from corpusmill._train.autotune.workload import DeviceOptions, TrialBudget
from corpusmill._train.micro_batches import count_tokens
from corpusmill._train.resolving import workload_of
from corpusmill._train.settings import DoctorSettings

_TIMED_SECONDS = 3


def doctor(settings: DoctorSettings, console: Console, version: str) -> tuple[dict[str, Any], str]:
    """Return what `--json` prints, and the same for people. It holds no path and no user's name."""
    device = devices.choose_eager_device(settings.device, "doctor")
    if settings.device == "auto" and (unused := devices.unusable_accelerator()):
        console.warn(unused)
    size = settings.size
    if not size and settings.model in FAMILIES:
        size = "4x256" if device.type == "cpu" else "small"
    options, endless = (
        DeviceOptions(settings.device, settings.precision),
        TrialBudget(reuses_verdicts=False),
    )
    with (
        silence_transformers(),
        devices.keeping_generators(),
        devices.reusing_memory(settings.device),
    ):
        workload = workload_of(*defaults.usual_parts(settings.model, size, settings.seq_len))
        console.say(f"Trying the kernels on {devices.name_of(device)}. That may take minutes.")
        trainer, memory, verdicts = build_trainer(
            workload, Strategy(Ranks()), options, endless, SilentConsole()
        )
        model, execution = trainer.model, trainer.micro_batcher.execution
        share = workload.target_share
        assert share
        batch = trial_rows(model.config, workload.batch_size, workload.seq_len, share)
        speed = count_tokens(batch) / time_a_step(trainer, batch, _TIMED_SECONDS)
        operations = speed * operations_per_token(model, batch, share)
        rate = devices.matrix_rate(device, execution.precision, is_peak=True)

    config = configs.config_from_dict(workload.config)
    result = {
        "versions": _versions(version),
        "device_name": devices.name_of(device),
        "unused_accelerator": devices.unusable_accelerator(),
        "model": family_of(config).name or config.model_type,
        "size": "{}x{}".format(*configs.depth_and_width(config)),
        "parameters": count_parameters(model),
        "seq_len": workload.seq_len,
        "batch_size": workload.batch_size,
        **execution.as_json(),
        "memory": memory,
        "checks": msgspec.to_builtins(verdicts),
        "tokens_per_second": speed,
        "matrix_rate": rate,
        "share_of_matrix_rate": operations / rate,
    }
    return result, _as_text(result, verdicts, execution.describe())


def _versions(version: str) -> dict[str, str]:
    versions = {
        "corpusmill": version,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }
    return versions | ({"CUDA": torch.version.cuda} if torch.version.cuda else {})


def _as_text(result: dict[str, Any], verdicts: list[Verdict], chosen: str) -> str:
    rows = {
        "Versions": ", ".join(" ".join(pair) for pair in result["versions"].items()),
        "System": f"{platform.system()} {platform.machine()}, {machine.cores()} cores, "
        f"{torch.get_num_threads()} threads, {format_size(machine.memory())}",
        "Device": result["device_name"],
        "Warning": result["unused_accelerator"],
        "Model": "{model} {size}, {parameters:,} parameters, steps of {batch_size} × "
        "{seq_len:,} tokens".format(**result),
        **{f"  {verdict.name}": verdict.describe() for verdict in verdicts},
        "Chosen": f"{chosen}; about {format_size(result['memory'])}",
        "Speed": f"{result['tokens_per_second']:,.0f} tokens/s, "
        f"{result['share_of_matrix_rate']:.0%} of the {result['matrix_rate'] / 1e9:,.0f} GFLOP/s "
        f"measured for a product of matrices in {result['precision']}",
    }
    return "\n".join(aligned([row for row in rows.items() if row[1]], "<", gap=2))
