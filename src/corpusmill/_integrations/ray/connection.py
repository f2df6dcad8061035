"""Reaching a Ray cluster, or starting one on this machine."""

import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any
from unittest.mock import patch

from corpusmill._base.errors import CorpusmillError, first_line, require
from corpusmill._base.units import MB

_WAIT = 10  # These are seconds. Ray itself would try for many minutes.
_STORE_PER_WORKER = 150 * MB  # That holds a worker's chunk and its next.


def check_address(address: str) -> None:
    if address.startswith("ray://"):
        raise CorpusmillError(
            f"--ray {address}: Ray Client cannot stream results. Run the command on a node of the "
            "cluster, or through `ray job submit`, with --ray auto."
        )
    if address not in ("local", "auto") and not address.rpartition(":")[2].isdigit():
        raise CorpusmillError(
            f"--ray cannot be {address!r}. Give local, auto, or the head's address and port as "
            "`ray start` prints them."
        )


def is_connected() -> bool:
    """Tell whether the caller's program has a connection, without paying for Ray's import."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def connection(address: str, workers: int) -> Iterator[Any]:
    """Yield the `ray` module. A connection that the caller's program has made is left open."""
    ray = require("ray", "ray", "--ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
            if address == "local":
                stack.enter_context(kept_to_this_machine())
                options |= {"num_cpus": workers, "num_gpus": 0, "include_dashboard": False}
                options["object_store_memory"] = (workers + 1) * _STORE_PER_WORKER
            stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints about lost nodes.
            stack.callback(ray.shutdown)
            _connect(ray, address, options)
        yield ray


@contextmanager
def kept_to_this_machine() -> Iterator[None]:
    """Keep a cluster that we start from reaching beyond this machine.

    Ray has no option to listen on loopback only, nor to do without its API server, which asks the
    clouds' metadata services where it runs even when usage reports are off.
    """
    from ray._private import node, ray_constants

    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, quiet),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False, create=True),
        patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None, create=True),
    ):
        yield


def _connect(ray: Any, address: str, options: dict[str, Any]) -> None:
    try:
        if address not in ("local", "auto"):
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _WAIT).close()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            ray.init(address, **options)
    except Exception as error:  # A refusal, another version and a missing token share no class.
        step = (
            "Leave out --ray to use this machine's cores without it"
            if address == "local"
            else "Check with `ray status` that the cluster is up and that this machine is a node"
        )
        raise CorpusmillError(f"--ray {address} failed ({first_line(error)}). {step}.") from error
