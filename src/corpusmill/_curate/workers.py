"""Measuring chunks in processes on this machine, as many as --memory allows."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from corpusmill._base import machine
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import MB, format_size, plural
from corpusmill._base.workers import SharedWork
from corpusmill._curate.attributes import Attributes, Measurer, Task
from corpusmill._prepare.settings import JobSettings

# benchmarks/curation.py checks these allowances.
_PROCESS = 170 * MB
_PER_TOKEN_OF_VOCABULARY = 1000
_PER_DOCUMENT_MEASURED = 1200  # A chunk's attributes are copied a few times on their way.
_PER_DOCUMENT_SELECTED = 32


def fitting_workers(attributes: Attributes, job: JobSettings, measures_bytes: int = 0) -> int:
    """Return how many processes may measure at once, or refuse a --memory that is too small."""
    corpus = attributes.corpus
    process = _PROCESS + _PER_TOKEN_OF_VOCABULARY * corpus.tokenizer.vocab_size + measures_bytes
    chunks = (span.chunk for span in attributes.spans)
    worker = process + max(c.size + _PER_DOCUMENT_MEASURED * c.info.documents for c in chunks)
    least = max(worker, process + _PER_DOCUMENT_SELECTED * len(corpus))
    if job.memory is not None and job.memory < least:
        raise CorpusmillError(
            f"--memory {format_size(job.memory)} is too small to curate "
            f"{plural(len(corpus), 'document')}. Give at least {-(-least // (10 * MB)) * 10}MB."
        )
    total = job.memory or machine.memory() // 4
    return max(1, min(job.workers or machine.cores(), total // worker))


def run_here(
    workers: int, measurer: Measurer, tasks: list[Task]
) -> Iterator[tuple[Task, list[bytes]]]:
    """With `workers` given, this is a `Runner`. The calling process counts as one of them."""
    threads = min(workers, len(tasks))
    if threads == 1:
        yield from ((task, measurer(task)) for task in tasks)
        return
    measure, pool = SharedWork(measurer, threads), ThreadPoolExecutor(threads)
    pending: deque[tuple[Task, Future[list[bytes]]]] = deque()
    try:
        for number, task in enumerate(tasks, start=1):
            pending.append((task, pool.submit(measure, task)))
            while len(pending) > (0 if number == len(tasks) else threads + 1):
                done, result = pending.popleft()
                yield done, result.result()
    finally:
        pool.shutdown(cancel_futures=True)
        measure.close()
