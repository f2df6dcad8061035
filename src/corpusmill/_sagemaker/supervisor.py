"""Running one host's ranks. torchrun would kill them 30 s after SIGTERM; SageMaker allows 120."""

import signal
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from typing import Any

from corpusmill._base import workers
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._sagemaker import rank
from corpusmill._sagemaker.rank import Outcome, Task


class StoppedError(Exception):
    """Raised when a signal has ended the ranks, after they have saved."""


def _wait_for_outcome(process: workers.Process) -> Outcome:
    assert process.stdout
    with process.stdout:
        try:
            outcome: Outcome = workers.receive(process.stdout, Outcome)
        except EOFError:
            outcome = Outcome(error=_explain_exit(process.wait()))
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


def supervise(tasks: list[Task]) -> dict[str, Any]:
    """Give each task a process, and return the first one's result. One failure ends them all."""
    children = [workers.spawn(rank.__name__) for _ in tasks]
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
