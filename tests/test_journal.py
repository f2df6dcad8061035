"""The journal loses a torn line and no other, wherever a kill lands."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from corpusmill._base.journal import Journal


class Line(msgspec.Struct):
    text: str


LINES = st.lists(st.builds(Line, st.text()), max_size=4)
# A call appends some lines, and is killed so many bytes into one more.
CALLS = st.tuples(LINES, st.builds(Line, st.text()), st.integers(0, 40))


@given(LINES, st.lists(CALLS, max_size=4))
def test_whatever_was_written_whole_is_read_back(first, calls):
    path = Path("journal.jsonl")
    Journal(path, Line).rewrite(first)
    expected = list(first)
    for lines, last, written in calls:
        journal = Journal(path, Line)
        for line in lines:
            journal.append(line)
        expected += lines
        if lines:
            data = msgspec.json.encode(last)
            with path.open("ab") as file:
                file.write(data[:written])
            expected += [last] if written >= len(data) else []
        assert Journal(path, Line).read() == expected


def test_threads_begin_a_journal_that_is_not_there():
    journal, lines = Journal(Path("journal.jsonl"), Line), [Line(f"{n:03}") for n in range(200)]
    assert journal.read() == []
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(journal.append, lines))
    assert sorted(journal.read(), key=lambda line: line.text) == lines
    assert journal.path.read_text().count("\n") == len(lines)
