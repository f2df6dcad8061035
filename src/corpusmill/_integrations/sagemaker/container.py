"""The configuration of a SageMaker training container.

SageMaker writes it to files under /opt/ml. Its launchers repeat it in `SM_` variables.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.files import read_bytes

_CHANNEL_PREFIX = "SM_CHANNEL_"
_SDK_CHANNELS = {"code", "sm_drivers"}  # The SDK adds these for its own use.


class _Resources(msgspec.Struct):
    """The content of resourceconfig.json."""

    current_host: str = "localhost"
    hosts: list[str] = []
    network_interface_name: str = ""


class _Channel(msgspec.Struct, rename="pascal"):
    """One entry of inputdataconfig.json."""

    training_input_mode: str = "File"
    s3_distribution_type: str = "FullyReplicated"


class TrainingContainer:
    """The container that this process runs in: its folders, hosts, data and hyperparameters."""

    def __init__(self) -> None:
        model = os.environ.get("SM_MODEL_DIR")
        default_base = Path(model).parent if model else "/opt/ml"
        self._base = Path(os.environ.get("SAGEMAKER_BASE_DIR") or default_base).absolute()
        self.model = Path(model or self._base / "model")
        self.checkpoints = self._base / "checkpoints"
        self.failure = Path(os.environ.get("SM_OUTPUT_DIR") or self._base / "output") / "failure"
        if not model and not (self._base / "input" / "config").is_dir():
            raise CorpusmillError(
                f"This is no SageMaker training container: there is no {self._base}/input/config "
                "and no SM_MODEL_DIR. Elsewhere, use `corpusmill pretrain` or `corpusmill train`."
            )

    def _read(self, file: str | None, variable: str | None, kind: Any) -> Any:
        """Decode a configuration file, or else a variable. Without either, return `kind()`."""
        path = self._base / "input" / "config" / f"{file}.json"
        is_file = file is not None and path.exists()
        text = read_bytes(path) if is_file else os.environ.get(variable or "")
        try:
            return msgspec.json.decode(text, type=kind) if text else kind()
        except msgspec.DecodeError as error:
            raise CorpusmillError(
                f"{path if is_file else variable} is not as SageMaker writes it "
                f"({first_line(error)}). Check what in the image sets it."
            ) from None

    def hyperparameters(self) -> dict[str, Any]:
        """Return the user's hyperparameters as options, without the SDK's and a tuning job's."""
        # The file is preferred, since SDK 3 sets SM_HPS through a shell, which loses apostrophes.
        return {
            name.lstrip("-").replace("-", "_"): _unquote(value)
            for name, value in self._read("hyperparameters", "SM_HPS", dict[str, Any]).items()
            if not name.startswith(("sagemaker_", "_"))
        }

    def hosts(self) -> tuple[list[str], int]:
        """Return the names of all the hosts, and this one's index among them."""
        resources = self._read("resourceconfig", None, _Resources)
        current = os.environ.get("SM_CURRENT_HOST") or resources.current_host
        hosts = sorted(self._read(None, "SM_HOSTS", list[str]) or resources.hosts or [current])
        if current not in hosts:
            raise CorpusmillError(
                f"This host, {current}, is not among {', '.join(hosts)}. "
                "Check SM_CURRENT_HOST and SM_HOSTS."
            )
        return hosts, hosts.index(current)

    def interface(self) -> str:
        """Return the name of the network interface that connects the hosts."""
        name: str = self._read("resourceconfig", None, _Resources).network_interface_name
        return os.environ.get("SM_NETWORK_INTERFACE_NAME") or name

    def data(self) -> tuple[Path, list[str]]:
        """Return the folder to train on, and the other channels' folders."""
        channels = self._read("inputdataconfig", "SM_INPUT_DATA_CONFIG", dict[str, _Channel])
        folders = {name.lower(): str(self._base / "input" / "data" / name) for name in channels}
        for variable, folder in os.environ.items():
            if variable.startswith(_CHANNEL_PREFIX):
                folders[variable.removeprefix(_CHANNEL_PREFIX).lower()] = folder
        folders = {name: folder for name, folder in folders.items() if name not in _SDK_CHANNELS}
        chosen = [name for name in ("train", "training") if name in folders] or sorted(folders)
        if len(chosen) != 1:
            found = f"the channels {', '.join(chosen)}" if chosen else "no channel"
            raise CorpusmillError(f"This job has {found}. Name the one with the data `train`.")
        channel = {name.lower(): c for name, c in channels.items()}.get(chosen[0], _Channel())
        if channel.training_input_mode == "Pipe":
            raise CorpusmillError(f"The channel {chosen[0]} is a pipe. Use File or FastFile mode.")
        if channel.s3_distribution_type == "ShardedByS3Key" and len(self.hosts()[0]) > 1:
            raise CorpusmillError(
                f"The channel {chosen[0]} is ShardedByS3Key, and every host needs all of it. "
                "Make it FullyReplicated."
            )
        return Path(folders.pop(chosen[0])), sorted(folders.values())

    def report_failure(self, message: str) -> None:
        """Write the file whose start SageMaker shows as the job's FailureReason."""
        with suppress(OSError):
            self.failure.parent.mkdir(parents=True, exist_ok=True)
            self.failure.write_text(message, "utf-8", "backslashreplace")


def _unquote(value: Any) -> Any:
    """Every value arrives as text, which SDK 2 also quotes. Numbers stay text, as flags do."""
    if isinstance(value, str):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value, type=str | bool | list[Any] | None)
    return value
