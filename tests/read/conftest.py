from pathlib import Path

import pytest
from support import prepare, texts_of


@pytest.fixture
def read(bpe):
    """Write a file, prepare it, and give its documents as text. `read.report` is the account."""

    def read(name, content=None, **options):
        if content is not None:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        corpus = prepare(name, bpe, **{"engine": "reference"} | options)
        read.report = corpus.report
        return texts_of(corpus)

    return read


@pytest.fixture
def small_reads(monkeypatch):
    """Puts the end of a read inside nearly every record."""
    for module in ("splitting", "json_cursor"):
        monkeypatch.setattr(f"corpusmill._read.{module}.BLOCK_SIZE", 7)
