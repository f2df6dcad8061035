"""Running one host's ranks. torchrun would kill them 30 s after SIGTERM; SageMaker allows 120."""

import signal
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from typing import Any

from corpusmill._base import workers
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._sagemaker import rank
from corpusmill._sagemaker.rank import Answer, Task


class StoppedError(Exception):
    """A signal ended the ranks, after they had saved."""


def _answer(process: workers.Process) -> Answer:
    assert process.stdout
    with process.stdout:
        try:
            answer: Answer = workers.receive(process.stdout, Answer)
        except EOFError:
            answer = Answer(error=_cause(process.wait()))
    return answer


def _cause(status: int) -> str:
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

    with ThreadPoolExecutor(len(children)) as pool, ExitStack() as afterwards:
        for child, pipe, task in zip(children, pipes, tasks, strict=True):
            afterwards.callback(workers.stop, child)
            workers.send(pipe, task)
        for number in (signal.SIGINT, signal.SIGTERM):
            afterwards.callback(signal.signal, number, signal.signal(number, ask_to_stop))
        answers = [pool.submit(_answer, child) for child in children]
        for answer in (done.result() for done in as_completed(answers)):
            if answer.error and not pipes[0].closed:
                raise CorpusmillError(answer.error)
            if answer.error:  # a rank may miss another that was not training yet, and just ended
                Console().warn(answer.error)
            if answer.result is None:
                ask_to_stop()
        if (result := answers[0].result().result) is None:
            raise StoppedError
        return result
