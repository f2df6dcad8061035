"""The limits of --exclude and --like, and --memory, are checked before their text is held."""

import re

import pytest
from curating import corpus_of, curate, paragraphs
from support import refusal, write_jsonl

from corpusmill._curate import choices, sizes
from corpusmill._curate.attributes import Attributes, fitting_workers
from corpusmill._prepare.settings import JobSettings

TEXTS = paragraphs(100)


def least_in(message):
    return int(re.search(r"Give at least (\d+)MB", message)[1])


@pytest.mark.parametrize("name", ["test.jsonl", "test.conll"])
def test_reading_stops_at_the_limit(bpe, monkeypatch, name):
    """The bytes at the end are an error only for a call that reads on."""
    monkeypatch.setattr(sizes, "MAX_CHARACTERS", 100_000)
    corpus_of(TEXTS[:2], bpe)
    write_jsonl("test.jsonl", TEXTS * 60)
    with open("test.conll", "w") as file:
        file.writelines([text.replace(" ", " O\n") + " B-END\n\n" for text in TEXTS] * 60)
    with open(name, "ab") as file:
        file.write(b"\xff\xfe{\n")
    assert "--exclude has over 100 kB of text" in refusal(curate, exclude=name)


@pytest.mark.parametrize("options", [{"exclude": "a.jsonl"}, {"like": "a.jsonl", "keep": "50%"}])
def test_too_little_memory_is_refused_with_the_least_that_will_do(bpe, monkeypatch, options):
    corpus_of(paragraphs(5, seed=1), bpe)
    write_jsonl("a.jsonl", TEXTS * 20)
    alone = least_in(refusal(curate, memory="1MB"))
    with monkeypatch.context() as patched:
        patched.delattr(choices, "read_texts")
        message = refusal(curate, memory=f"{alone}MB", **options)
    assert "with these files" in message
    assert curate(memory=f"{least_in(message)}MB", **options)["documents"]


def test_each_further_worker_needs_room_for_its_phrases(bpe):
    attributes = Attributes(corpus_of(TEXTS, bpe)._documents)
    job = JobSettings(workers=8, memory=10**9)
    extras = [(0, 0), (0, 4 * 10**8), (2 * 10**8, 4 * 10**8)]
    assert [fitting_workers(attributes, job, *each) for each in extras] == [5, 3, 2]
