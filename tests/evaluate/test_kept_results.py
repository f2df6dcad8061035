"""Which of a run's stored results are still shown."""

from corpusmill._run.folder import Run
from corpusmill._run.results import Result, keep_result, results_up_to


def test_a_result_gives_way_only_to_a_later_one_on_the_same_data():
    def keep(step, content, has_key):
        result = Result("pairs.jsonl", "100 pairs", step, 9, [], [content], key=content * has_key)
        keep_result(Run("run"), result, content)

    def shown(step=9):
        return sorted((x.step, *x.caveats) for x in results_up_to(Run("run"), step))

    # The first release stored no key.
    keep(1, "a", has_key=False)
    keep(1, "b", has_key=False)
    assert shown() == [(1, "a"), (1, "b")]
    keep(2, "a", has_key=True)
    keep(2, "b", has_key=True)
    keep(3, "a", has_key=True)
    assert shown() == [(2, "b"), (3, "a")]
    assert shown(2) == [(2, "a"), (2, "b")]
