"""Measuring chunks for `curate` on a Ray cluster. Nodes read, and the caller stores."""

import pickle
import platform
from collections.abc import Iterator
from typing import Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._curate.attributes import Measurer, Task
from corpusmill._integrations.ray.connection import RECOUNT, RETRIES, connection, failure_message
from corpusmill._integrations.ray.tasks import source_digest

# Ray keeps its processes, so a job's tables are built once in each.
_measurers: dict[Any, Measurer] = {}


def _measure(code: str, references: list[Any], task: Task) -> list[bytes] | CorpusmillError:
    """The reference comes in a list, so that Ray does not fetch its object for every task."""
    import ray

    (reference,) = references
    try:
        if reference not in _measurers:
            if code != source_digest():
                raise CorpusmillError(
                    "its corpusmill differs from this machine's. Install the same."
                )
            _measurers.clear()
            _measurers[reference] = pickle.loads(ray.get(reference))
        measurer = _measurers[reference]
        if not measurer.folder.marker.exists():
            raise CorpusmillError(
                f"it does not see {measurer.folder}. Put the corpus at a URL, or in a folder that "
                "every node mounts at the same path."
            )
    except CorpusmillError as error:
        return CorpusmillError(f"The Ray node {platform.node()} cannot take part: {error}")
    try:
        return measurer(task)
    except CorpusmillError as error:
        return error


def run_on_ray(
    address: str, workers: int, measurer: Measurer, tasks: list[Task]
) -> Iterator[tuple[Task, list[bytes]]]:
    """`workers` is the size of a cluster that is started here."""
    with connection(address, workers) as ray:
        measure = ray.remote(max_retries=RETRIES)(_measure)
        # Ray would hand over the measurer's arrays read-only, and it adds to its tables.
        shared, code = [ray.put(pickle.dumps(measurer))], source_digest()
        waiting = tasks[::-1]
        running: dict[Any, Task] = {}
        try:
            while waiting or running:
                while waiting and len(running) < 2 * max(1, ray.cluster_resources().get("CPU", 0)):
                    task = waiting.pop()
                    running[measure.remote(code, shared, task)] = task
                for ready in ray.wait(list(running), timeout=RECOUNT)[0]:
                    yield running.pop(ready), _result(ray, ready)
        finally:
            for reference in running:  # The connection may be the user's, and stay open.
                ray.cancel(reference)


def _result(ray: Any, ready: Any) -> list[bytes]:
    try:
        result: list[bytes] | CorpusmillError = ray.get(ready)
    except ray.exceptions.RayError as error:
        raise CorpusmillError(failure_message(error)) from None
    if isinstance(result, CorpusmillError):
        raise result
    return result
