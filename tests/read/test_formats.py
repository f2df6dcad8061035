"""The table of formats: a reader and a row are all that a new format needs."""

import gzip
import io
import sys
import types
import zipfile
from pathlib import Path

import pytest
from support import refusal

from corpusmill._read import formats
from corpusmill._read.blocks import TEXT, BlockBuilder
from corpusmill._read.streams import random_access


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def read_book(stream, file):
    """A book is a zip file with a member for each page, much as Word's documents are."""
    file.unit, builder = "page", BlockBuilder(file)
    with random_access(stream) as seekable, zipfile.ZipFile(seekable) as archive:
        for number, name in enumerate(archive.namelist(), start=1):
            builder.add(archive.read(name), number, TEXT)
    yield builder.take()


BOOK = zipped({"1.xml": "One.", "2.xml": "Two."})


@pytest.fixture(autouse=True)
def _books(monkeypatch):
    monkeypatch.setitem(sys.modules, "corpusmill._read.book", types.SimpleNamespace(read=read_book))
    row = formats.InputFormat(
        "book", "book.read", ("book",), magic=(b"PK",), is_text=False, memory=7
    )
    monkeypatch.setitem(formats.FORMATS, "book", row)
    monkeypatch.setitem(formats._BY_SUFFIX, "book", row)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.book", BOOK), ("a.book.gz", gzip.compress(BOOK)), ("a.zip", zipped({"a.book": BOOK}))],
    ids=["plain", "compressed", "in an archive"],
)
def test_a_new_format_is_read(read, name, content):
    assert read(f"in/{name}", content) == read("in") == ["One.", "Two."]


def test_a_new_format_is_listed_and_its_memory_is_counted(read):
    Path("a.unknown").write_text("What is this?")
    assert ".xlsm and .book, and Wikipedia" in refusal(read, "a.unknown")
    assert formats.library_memory(["a.book", "b.book", "c.txt"]) == 7
