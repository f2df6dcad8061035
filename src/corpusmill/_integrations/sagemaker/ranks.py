"""One host's ranks: `supervise` starts a process for each, in which `serve` trains.

A rank stops when its pipe is closed. torchrun is not used, because it would kill the ranks 30 s
after SIGTERM, and SageMaker allows 120 s for saving.
"""

import gc
import os
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from typing import IO, Any

import msgspec

from corpusmill import _api
from corpusmill._base import workers
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.settings import parse
from corpusmill._pretrain.settings import PretrainOptions


class RankTask(msgspec.Struct):
    """What the supervisor tells a rank to train on."""

    data: str
    is_corpus: bool
    options: dict[str, Any]
    environment: dict[str, str]


class RankOutcome(msgspec.Struct):
    """How a rank ended. With neither a result nor an error, a signal stopped it."""

    result: dict[str, Any] | None = None
    error: str = ""


class StoppedError(Exception):
    """Raised when a signal has ended the ranks, after they have saved."""


def _wait_for_outcome(process: workers.Process) -> RankOutcome:
    assert process.stdout
    with process.stdout:
        try:
            outcome: RankOutcome = workers.receive(process.stdout, RankOutcome)
        except EOFError:
            outcome = RankOutcome(error=_explain_exit(process.wait()))
    return outcome


def _explain_exit(status: int) -> str:
    """Explain an exit status. SIGTERM is how a rank is asked to stop, so it is no error."""
    if status == -signal.SIGTERM:
        return ""
    if status == -signal.SIGKILL:
        return (
            "A process of the job was killed, most likely for want of memory. Choose a larger "
            "instance, or lower `micro_batch_size`."
        )
    return f"A process of the job ended with status {status}. The log has more."


def supervise(tasks: list[RankTask]) -> dict[str, Any]:
    """Give each task a process, and return the first one's result. One failure ends them all."""
    children = [workers.spawn(__name__) for _ in tasks]
    pipes = [child.stdin for child in children if child.stdin]

    def ask_to_stop(*_: object) -> None:
        for pipe in pipes:
            pipe.close()

    with ThreadPoolExecutor(len(children)) as pool, ExitStack() as cleanup:
        for child, pipe, task in zip(children, pipes, tasks, strict=True):
            cleanup.callback(workers.stop, child)
            workers.send(pipe, task)
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handler = signal.signal(number, ask_to_stop)
            cleanup.callback(signal.signal, number, previous_handler)
        futures = [pool.submit(_wait_for_outcome, child) for child in children]
        for outcome in (done.result() for done in as_completed(futures)):
            is_stopping = pipes[0].closed
            if outcome.error and not is_stopping:
                raise CorpusmillError(outcome.error)
            if outcome.error:  # A rank may have lost another that ended before it was training.
                Console().warn(outcome.error)
            if outcome.result is None:
                ask_to_stop()
        result = futures[0].result().result
        if result is None:
            raise StoppedError
        return result


def _stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _train(task: RankTask) -> dict[str, Any]:
    if task.is_corpus:
        return _api.train(task.data, **task.options)
    began = time.monotonic()
    options = parse(PretrainOptions, task.options)
    _api.check_training("Training", options.call)
    from corpusmill._integrations.sagemaker.sharing import send_corpus
    from corpusmill._pretrain.command import pretrain
    from corpusmill._pretrain.corpus_builder import Helpers
    from corpusmill._read.sources import inputs_of

    helpers = Helpers(_api.executor_for(options.job, Console()))
    return pretrain(inputs_of(task.data), options, Console(), began, helpers, send_corpus)


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Do one task. `workers.spawn` calls this in the new process."""
    # A signal to the job's whole process group would count as a second one, and prevent the save.
    os.setsid()
    gc.enable()
    task: RankTask = workers.receive(requests, RankTask)
    os.environ.update(task.environment)
    threading.Thread(target=_stop_when_closed, args=[requests.fileno()], daemon=True).start()
    try:
        outcome = RankOutcome(_train(task))
    except CorpusmillError as error:
        outcome = RankOutcome(error=str(error))
    except Exception as error:
        traceback.print_exc()
        outcome = RankOutcome(
            error=f"{type(error).__name__}: {first_line(error)}. The log has more."
        )
    workers.send(replies, outcome)
