"""The training order of a corpus that gains text."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from corpusmill._rows.growing import GrowingRows


class Part:
    """What the order needs to know of some rows."""

    masker, sequences, settings = None, 1, SimpleNamespace(seq_len=8)

    def __init__(self, rows):
        self._rows = rows
        self.source = SimpleNamespace(plan=SimpleNamespace(account=SimpleNamespace(filled=rows)))
        self.documents = SimpleNamespace(fingerprint=self, tokenizer=SimpleNamespace(identity=""))

    def __len__(self):
        return self._rows


def order(sizes, added_at, count, start=0):
    rows = GrowingRows(list(map(Part, sizes)), added_at, start)
    return rows, [rows.locate(position) for position in range(count)]


def test_the_worked_example():
    for added_at, expected in ((2, "A0A1A2B0B1A3A4A5B2"), (4, "A0A1A2A3B0B1A4A5A6")):
        _, located = order([3, 2], [added_at], 9)
        assert "".join(f"{'AB'[part]}{position}" for part, position in located) == expected


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 15)), min_size=2, max_size=4))
def test_a_new_part_changes_nothing_that_was_reached_and_each_part_goes_on_in_its_order(parts):
    sizes = [size for size, _ in parts]
    added_at = [sum(step for _, step in parts[1 : n + 1]) for n in range(1, len(parts))]
    rows, located = order(sizes, added_at, 120)
    earlier, before = order(sizes[:-1], added_at[:-1], 120)
    kept = max(added_at[-1], earlier.unrepeated)
    assert located[:kept] == before[:kept]
    assert located[kept : rows.unrepeated] == [(len(sizes) - 1, n) for n in range(sizes[-1])]
    for number in range(len(sizes)):
        own = [position for part, position in located if part == number]
        assert own == list(range(rows.positions_after(120)[number]))
    assert [rows.position_of(*place) for place in located] == list(range(120))
    assert order(sizes, added_at, 100, start=20)[1] == located[20:]
