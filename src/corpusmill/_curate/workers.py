"""How many processes --memory allows to measure chunks."""

from corpusmill._base import machine
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import MB, format_size, plural
from corpusmill._curate.attributes import Attributes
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
