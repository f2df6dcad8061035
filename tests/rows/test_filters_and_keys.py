"""A new filter needs no more than its class, and nothing that decides a plan escapes its key."""

import pickle
import pkgutil
from dataclasses import dataclass, fields, is_dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from support import prepare, refusal

import corpusmill
from corpusmill._base.settings import about
from corpusmill._corpus import documents_of
from corpusmill._inspect.settings import ShowOptions, ShowSettings
from corpusmill._inspect.show import show
from corpusmill._rows import filters
from corpusmill._rows.account import LEFT_OUT
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.filters import Duplicates, Filter, Reason, TooShort
from corpusmill._rows.fim import Fim
from corpusmill._rows.layout import Framing, Layout
from corpusmill._rows.packing import BestFitPacker, BinPacker, ConcatPacker
from corpusmill._rows.plan import key_of
from corpusmill._rows.settings import DocumentSettings, RowSettings
from corpusmill._rows.subset import Share, Subset
from corpusmill._rows.truncation import PromptTruncator


class MoreSettings(DocumentSettings, frozen=True, kw_only=True):
    without_id: Annotated[int | None, about("Leave out documents with this id.")] = None
    only_longest: Annotated[bool, about("Keep only the longest documents.")] = False


@dataclass
class HasId(Filter):
    without_id: int
    reason = Reason("has-id", "a banned token", "Ban another id.")

    def keep(self, table, documents):
        all_ids = documents.gather(table.starts, table.lengths)
        return np.array([self.without_id not in ids for ids in all_ids])


@dataclass
class NotLongest(Filter):
    only_longest: bool
    reason = Reason("not-longest", "not the longest")

    def scan(self, documents):
        self.longest = max(table.lengths.max() for table in documents.tables(2))

    def keep(self, table, documents):
        return table.lengths == self.longest


@pytest.fixture
def documents(bpe, monkeypatch):
    monkeypatch.setattr(filters, "FILTERS", (*filters.FILTERS, HasId, NotLongest))
    for kind in (HasId, NotLongest):
        monkeypatch.setitem(LEFT_OUT, kind.reason.name, ("document", kind.reason.wording))
    all_ids = [[9, 10], [9, 11, 12], [9, 10], [9], [9, 13]]
    return documents_of(prepare([{"ids": ids} for ids in all_ids], bpe, ids_key="ids"))


def rows_of(documents, **options):
    return RowDataset(documents, RowSettings(seq_len=8, packing="none"), MoreSettings(**options))


def kept(documents, **options):
    rows = rows_of(documents, **options)
    return [rows.pack(row)[0].pieces[0].document for row in range(len(rows))]


def test_a_filter_that_reads_ids_gets_a_plan_for_each_value(documents):
    assert kept(documents) == [0, 1, 2, 3, 4]
    assert kept(documents, without_id=10) == [1, 3, 4]
    assert kept(documents, without_id=11) == [0, 2, 3, 4]
    assert len(list(Path("corpus/plans").iterdir())) == 3
    assert "left out: 5 has-id. Ban another id." in refusal(kept, documents, without_id=9)
    assert {"without_id", "dedupe"} <= filters.filter_settings()


def test_a_document_counts_under_the_first_filter_that_leaves_it_out(documents, capsys):
    examples = MoreSettings(without_id=10, dedupe=True, min_tokens=2)
    options = ShowOptions(show=ShowSettings(), rows=RowSettings(), per_document=examples)
    assert show(documents, options, quiet=False)["account"]["left_out"] == {
        "duplicate": {"items": 1, "tokens": 2},
        "too-short": {"items": 1, "tokens": 1},
        "has-id": {"items": 1, "tokens": 2},
    }
    assert "Left out    1 document, 2 tokens: a banned token" in capsys.readouterr().out


def test_a_scan_runs_only_to_make_a_plan_and_leaves_nothing_behind(documents, monkeypatch):
    rows = rows_of(documents, only_longest=True)
    [rule] = pickle.loads(pickle.dumps(rows)).source.layout.subset.filters
    assert vars(rule) == {"only_longest": True}
    monkeypatch.setattr(NotLongest, "scan", lambda *args: pytest.fail("scanned again"))
    assert kept(documents, only_longest=True) == [1]


def test_a_filter_is_not_asked_about_no_documents(documents):
    assert "left out: 5 too-short" in refusal(kept, documents, min_tokens=9, without_id=10)


def test_the_fields_and_the_order_of_filters_count_in_the_key():
    @dataclass
    class TooShortWithFrame(TooShort):
        frame: int = 0

    def key(*rules):
        return key_of(replace(LAYOUT, subset=Subset(filters=rules)))

    assert key(TooShortWithFrame(3)) != key(TooShortWithFrame(3, frame=2)) != key(TooShort(3))
    assert key(Duplicates(True), TooShort(3)) != key(TooShort(3), Duplicates(True))


def test_every_filter_has_its_own_reason():
    names = [kind.reason.name for kind in (*filters.FILTERS, filters.NoTarget)]
    assert len(LEFT_OUT) == len(names) + 5  # Planning itself has five reasons.


LAYOUT = Layout(
    seq_len=16,
    framing=Framing([0], [2], each_piece=False),
    packer=BinPacker,
    subset=Subset((Share(0, 0.5, seed=1),)),
    truncator=PromptTruncator("start", (1,)),
    fim=Fim(0.5, 0.5, (7, 8, 9), ("<x>",)),
)
# These are other values for the fields that `variants` cannot change by itself.
OTHER_VALUES = {"packer": BestFitPacker, "filters": (TooShort(3),)}


def field_names(value):
    return [field.name for field in fields(value)] if is_dataclass(value) else value._fields


def variants(value, path):
    """Yield copies of `value` that differ from it in one field, at any depth, with its path."""
    name = path.rpartition(".")[2]
    if name in OTHER_VALUES:
        yield path, OTHER_VALUES[name]
    elif is_dataclass(value) or hasattr(value, "_fields"):
        with_fields = replace if is_dataclass(value) else type(value)._replace
        for field in field_names(value):
            for where, other in variants(getattr(value, field), f"{path}.{field}"):
                yield where, with_fields(value, **{field: other})
    elif isinstance(value, list | tuple) and value:
        for where, other in variants(value[0], f"{path}.0"):
            yield where, type(value)([other, *value[1:]])
    elif isinstance(value, bool):
        yield path, not value
    elif isinstance(value, int | float | str):
        yield path, value + type(value)(1)
    else:
        pytest.fail(f"Give {path} a value in LAYOUT or in OTHER_VALUES.")


def test_every_field_of_a_layout_counts_in_the_key():
    keys = {path: key_of(layout) for path, layout in variants(LAYOUT, "layout")}
    assert {"layout.framing.tail.0", "layout.subset.shares.0.seed", "layout.fim.rate"} < {*keys}
    assert [path for path, key in keys.items() if key == key_of(LAYOUT)] == []


def subclasses(kind):
    return [kind, *(found for child in kind.__subclasses__() for found in subclasses(child))]


def test_every_packer_has_its_own_key():
    for module in pkgutil.walk_packages(corpusmill.__path__, "corpusmill."):
        source = Path(module.module_finder.find_spec(module.name).origin).read_text()
        if "Packer" in source:
            import_module(module.name)
    packers = [*subclasses(BinPacker), *subclasses(ConcatPacker)]
    assert len(packers) >= 8
    assert len({key_of(replace(LAYOUT, packer=packer)) for packer in packers}) == len(packers)
