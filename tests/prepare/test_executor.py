"""The executor of this machine, with functions that do next to nothing."""

import os

import psutil
import pytest
from executor_tasks import DiesAtTheStart, fail_at_two, meet, timed
from support import refusal

from corpusmill import CorpusmillError
from corpusmill._base.executor import LocalExecutor, Memory

pytestmark = pytest.mark.medium


def results_of(function, tasks, workers=2, **options):
    with LocalExecutor().map(function, tasks, workers, **options) as results:
        return list(results)


def test_results_come_in_order_and_the_caller_works_on_a_list():
    before = psutil.Process().children()
    numbers, pids = zip(*results_of(meet, [0, 1, 2, 3]), strict=True)
    assert numbers == (0, 1, 2, 3)
    assert len(set(pids)) == 2
    assert os.getpid() in pids
    assert psutil.Process().children() == before


def test_a_caller_that_makes_the_tasks_only_hears_of_their_progress():
    amounts = []
    numbers, pids = zip(*results_of(meet, range(4), progress=amounts.append), strict=True)
    assert list(numbers) == sorted(amounts) == [0, 1, 2, 3]
    assert len(set(pids) - {os.getpid()}) == 2


def test_a_task_that_exceeds_the_memory_runs_alone():
    memory = Memory(per_worker=0, for_tasks=10, cost=int)
    executor = LocalExecutor()
    with (
        executor.head_start(2, "executor_tasks"),
        executor.map(timed, iter([5, 5, 11, 5]), 2, memory=memory) as results,
    ):
        first, second, (began, ended), last = results
    assert max(first[1], second[1]) <= began < ended <= last[0]


def test_an_error_comes_in_its_place_whether_from_a_task_or_from_making_one():
    for function, tasks in ((fail_at_two, range(5)), (int, map(fail_at_two, range(5)))):
        with LocalExecutor().map(function, tasks, 2) as results:
            assert [next(results), next(results)] == [0, 1]
            with pytest.raises(CorpusmillError) as raised:
                next(results)
        assert raised.value.add_flags == ("--three",)


def test_a_worker_that_dies_at_the_start_is_missed_only_if_it_is_needed():
    assert "ended with status -9" in refusal(results_of, DiesAtTheStart(), range(9))
    assert results_of(DiesAtTheStart(), list(range(20))) == list(range(20))
