"""What a training container is told: by SM_ variables where a launcher set them, else by files."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.files import read_bytes

_CHANNEL = "SM_CHANNEL_"
_OF_THE_SDK = {"code", "sm_drivers"}


class _Resources(msgspec.Struct):
    current_host: str = "localhost"
    hosts: list[str] = []
    network_interface_name: str = ""


class _Channel(msgspec.Struct, rename="pascal"):
    training_input_mode: str = "File"
    s3_distribution_type: str = "FullyReplicated"


class Container:
    def __init__(self) -> None:
        model = os.environ.get("SM_MODEL_DIR")
        usual = Path(model).parent if model else "/opt/ml"
        self._base = Path(os.environ.get("SAGEMAKER_BASE_DIR") or usual).absolute()
        self.model = Path(model or self._base / "model")
        self.checkpoints = self._base / "checkpoints"
        self.failure = Path(os.environ.get("SM_OUTPUT_DIR") or self._base / "output") / "failure"
        if not model and not (self._base / "input" / "config").is_dir():
            raise CorpusmillError(
                f"This is no SageMaker training container: there is no {self._base}/input/config "
                "and no SM_MODEL_DIR. Elsewhere, use `corpusmill pretrain` or `corpusmill train`."
            )

    def _told(self, file: str | None, variable: str | None, kind: Any) -> Any:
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
        """The file goes first: SDK 3 sets SM_HPS through a shell, which loses apostrophes."""
        return {
            name.lstrip("-").replace("-", "_"): _decoded(value)
            for name, value in self._told("hyperparameters", "SM_HPS", dict[str, Any]).items()
            if not name.startswith(("sagemaker_", "_"))  # the SDK's and a tuning job's own
        }

    def hosts(self) -> tuple[list[str], int]:
        """All of them, and this one's place."""
        resources = self._told("resourceconfig", None, _Resources)
        own = os.environ.get("SM_CURRENT_HOST") or resources.current_host
        hosts = sorted(self._told(None, "SM_HOSTS", list[str]) or resources.hosts or [own])
        if own not in hosts:
            raise CorpusmillError(
                f"This host, {own}, is not among {', '.join(hosts)}. "
                "Check SM_CURRENT_HOST and SM_HOSTS."
            )
        return hosts, hosts.index(own)

    def interface(self) -> str:
        """That of the network between the hosts."""
        name: str = self._told("resourceconfig", None, _Resources).network_interface_name
        return os.environ.get("SM_NETWORK_INTERFACE_NAME") or name

    def data(self) -> tuple[Path, list[str]]:
        """The folder to train on, and the other channels' folders."""
        told = self._told("inputdataconfig", "SM_INPUT_DATA_CONFIG", dict[str, _Channel])
        folders = {name.lower(): str(self._base / "input" / "data" / name) for name in told}
        for variable, folder in os.environ.items():
            if variable.startswith(_CHANNEL):
                folders[variable.removeprefix(_CHANNEL).lower()] = folder
        folders = {name: folder for name, folder in folders.items() if name not in _OF_THE_SDK}
        chosen = [name for name in ("train", "training") if name in folders] or sorted(folders)
        if len(chosen) != 1:
            found = f"the channels {', '.join(chosen)}" if chosen else "no channel"
            raise CorpusmillError(f"This job has {found}. Name the one with the data `train`.")
        how = {name.lower(): how for name, how in told.items()}.get(chosen[0], _Channel())
        if how.training_input_mode == "Pipe":
            raise CorpusmillError(f"The channel {chosen[0]} is a pipe. Use File or FastFile mode.")
        if how.s3_distribution_type == "ShardedByS3Key" and len(self.hosts()[0]) > 1:
            raise CorpusmillError(
                f"The channel {chosen[0]} is ShardedByS3Key, and every host needs all of it. "
                "Make it FullyReplicated."
            )
        return Path(folders.pop(chosen[0])), sorted(folders.values())

    def report(self, message: str) -> None:
        """SageMaker shows the start of this file as the job's FailureReason."""
        with suppress(OSError):
            self.failure.parent.mkdir(parents=True, exist_ok=True)
            self.failure.write_text(message, "utf-8", "backslashreplace")


def _decoded(value: Any) -> Any:
    """All arrive as text, which SDK 2 also quotes. Numbers stay text, as on the command line."""
    if isinstance(value, str):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value, type=str | bool | list[Any] | None)
    return value
