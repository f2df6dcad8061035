"""The process of one rank. It trains, sends back the outcome, and stops when its pipe is closed."""

import gc
import os
import signal
import threading
import time
import traceback
from typing import IO, Any

import msgspec

from corpusmill import _api
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.settings import parse
from corpusmill._base.workers import receive, send
from corpusmill._pretrain.settings import PretrainOptions


class Task(msgspec.Struct):
    """What the supervisor tells a rank to train on."""

    data: str
    is_corpus: bool
    options: dict[str, Any]
    environment: dict[str, str]


class Outcome(msgspec.Struct):
    """How a rank ended. With neither a result nor an error, a signal stopped it."""

    result: dict[str, Any] | None = None
    error: str = ""


def _stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _train(task: Task) -> dict[str, Any]:
    if task.is_corpus:
        return _api.train(task.data, **task.options)
    began = time.monotonic()
    _api.require_training("Training")
    from corpusmill._pretrain.command import pretrain
    from corpusmill._read.sources import inputs_of
    from corpusmill._sagemaker.sharing import send_corpus

    options = parse(PretrainOptions, task.options)
    pool = _api.pool_for(options.job)
    return pretrain(inputs_of(task.data), options, Console(), began, pool, send_corpus)


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Do one task. `workers.spawn` calls this in the new process."""
    # A signal to the job's whole process group would count as a second one, and prevent the save.
    os.setsid()
    gc.enable()
    task: Task = receive(requests, Task)
    os.environ.update(task.environment)
    threading.Thread(target=_stop_when_closed, args=[requests.fileno()], daemon=True).start()
    try:
        outcome = Outcome(_train(task))
    except CorpusmillError as error:
        outcome = Outcome(error=str(error))
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome(error=f"{type(error).__name__}: {first_line(error)}. The log has more.")
    send(replies, outcome)
