"""One process of a job: it does a task, answers, and stops when its pipe is closed."""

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
    data: str
    is_corpus: bool
    options: dict[str, Any]
    variables: dict[str, str]


class Answer(msgspec.Struct):
    result: dict[str, Any] | None = None
    error: str = ""


def _stop_with(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _work(task: Task) -> dict[str, Any]:
    if task.is_corpus:
        return _api.train(task.data, **task.options)
    began = time.monotonic()
    _api.require_training("Training")
    from corpusmill._pretrain.command import pretrain
    from corpusmill._read.sources import inputs_of
    from corpusmill._sagemaker.sharing import share

    options = parse(PretrainOptions, task.options)
    pool = _api.pool_for(options.job)
    return pretrain(inputs_of(task.data), options, Console(), began, pool, share)


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    os.setsid()  # a signal to the job's whole group would be a second one, which forbids saving
    gc.enable()
    task: Task = receive(requests, Task)
    os.environ.update(task.variables)
    threading.Thread(target=_stop_with, args=[requests.fileno()], daemon=True).start()
    try:
        answer = Answer(_work(task))
    except CorpusmillError as error:
        answer = Answer(error=str(error))
    except Exception as error:
        traceback.print_exc()
        answer = Answer(error=f"{type(error).__name__}: {first_line(error)}. The log has more.")
    send(replies, answer)
