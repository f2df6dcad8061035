"""Dividing --memory among the processes. benchmarks/preparing/memory.py checks these allowances."""

from corpusmill._base import machine
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import MB, format_size
from corpusmill._prepare.chunking import MAX_SIZE_FACTOR, ChunkInput
from corpusmill._prepare.request import Request
from corpusmill._read.blocks import LENGTH, RAW
from corpusmill._read.formats import FORMATS, is_raw
from corpusmill._read.reader import reader_memory
from corpusmill._read.sources import Source
from corpusmill._tokenize.checks import fast_engine_for
from corpusmill._tokenize.splitting import max_section_length

_PARENT = 70 * MB
_WORKER = 55 * MB
_EXTRACTORS = 50 * MB
_EXTRACTING = 30  # The tree of a page or a document takes so many times its bytes.
# These are the bytes of memory needed for each byte of a record in a worker, and of text that
# cannot be split.
_SHAPING, _REFERENCE = 9, 250


class MemoryBudget:
    """Decides how many workers fit, and whether the fast engine does."""

    def __init__(self, request: Request, sources: list[Source], is_fast: bool) -> None:
        limit, largest_chunk = request.read.record_limit, MAX_SIZE_FACTOR * request.chunk_size
        self._unbroken = max_section_length(limit)
        kind = request.tokenizer.info.kind
        cache = engine.memory if is_fast and (engine := fast_engine_for(kind)) else 0
        tokenizer = request.tokenizer.memory
        format = FORMATS.get(request.read.format)
        has_raw = bool(format and format.is_raw) or any(is_raw(x.path) for x in sources)
        self._has_raw = has_raw
        worker = _WORKER + tokenizer + cache + (_EXTRACTORS if has_raw else 0)
        parent = _PARENT + reader_memory(sources, request.read) + largest_chunk + tokenizer // 8
        costliest = largest_chunk + self._record_cost(limit, has_raw)
        # A Unigram is large already, so where its engine does not fit the reference does the work.
        optional = cache if kind == "Unigram" else 0
        least = -(-(parent + worker - optional + costliest) // (10 * MB)) * 10 * MB
        if request.job.memory is None:
            total = max(machine.memory() // 4, least + optional)
        elif (total := request.job.memory) < least:
            raise CorpusmillError(
                f"--memory {format_size(total)} is too small for this tokenizer and input. Give at "
                f"least {least // MB}MB, or lower --max-record-size and --chunk-size."
            )
        self._given = request.job.memory
        self.is_fast = is_fast and total >= parent + worker + costliest
        worker -= 0 if self.is_fast else optional
        self.wanted_workers = request.job.workers or machine.cores()
        fitting = min(
            (total - parent - costliest) // worker,  # The costliest chunk can run alone.
            (total - parent) // (worker + largest_chunk),
        )
        self.workers = max(1, min(self.wanted_workers, fitting))
        self.per_worker = worker + largest_chunk
        self.for_chunks = total - parent - self.workers * worker  # The chunks under way share this.

    def _record_cost(self, size: int, is_raw: bool) -> int:
        per_byte = _EXTRACTING if is_raw else _SHAPING
        return per_byte * size + _REFERENCE * min(size, self._unbroken)

    def memory_for(self, chunk_input: ChunkInput) -> int:
        blocks = [block for segment in chunk_input.blocks for block in segment]
        largest = max(int(block.table[:, LENGTH].max()) for block in blocks)
        if self._has_raw or not any(RAW in block.kinds for block in blocks):
            return chunk_input.size + self._record_cost(largest, self._has_raw)
        # Nothing told of the pages or documents inside an archive until it was read.
        needed = chunk_input.size + self._record_cost(largest, True) + _EXTRACTORS
        if self._given and needed > self.for_chunks:
            megabytes = -(-(self._given + needed - self.for_chunks) // (10 * MB)) * 10
            raise blocks[0].file.error(
                f"--memory {format_size(self._given)} is too small for the pages or documents "
                f"here. Give at least {megabytes}MB; finished work is kept."
            )
        return needed
