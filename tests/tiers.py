"""A pytest plugin that sorts the tests into tiers, and in CI fails those that skip.

A test's marker gives its tier: `medium`, a slow group's name, or `thorough`. The rest are `quick`.
It may be on the test, or on the whole file as `pytestmark`.

    quick       starts no process, browser or server, and takes a second or so
    medium      starts one of those, or takes longer
    slow        needs Ray, S3 or SageMaker's toolkit, runs a guide, kills a job over and over, takes
                several ranks, trains until a model has learnt, compiles every family, visits the
                viewer by mouse, keyboard and phone, installs llama.cpp and Ollama, tries all of
                TRL's templates, or takes the stand-in GPU; it is marked with one of `GROUPS`
    thorough    is needed only before a release

Outside CI a test may skip for want of Chromium, llama.cpp, Ollama, the Hub or the shared corpora.
"""

import os

import pytest

GROUPS = (
    *("ray", "s3", "sagemaker", "guides", "kills", "ranks"),
    *("learning", "compiling", "viewer", "gguf", "templates", "stand_in_gpu"),
)
TIERS = ("thorough", "slow", "medium", "quick")  # A test with several markers is in the first.
# CI can install anything else, so only a skip whose reason starts with this is allowed there.
NO_HARDWARE = "No such hardware:"


def pytest_configure(config):
    for group in GROUPS:
        config.addinivalue_line("markers", f"{group}: a group of the slow tier")


def _tier(item):
    names = {mark.name for mark in item.iter_markers()}
    if names.intersection(GROUPS):
        names.add("slow")
    elif "slow" in names:
        raise pytest.UsageError(f"{item.nodeid}: in place of slow, use one of {', '.join(GROUPS)}.")
    return next((tier for tier in TIERS if tier in names), "quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The markers are added before `-m` selects by them."""
    for item in items:
        item.add_marker(tier := _tier(item))
        if tier == "thorough" and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(3600))  # These may download gigabytes.


def _fail_if_skipped(report):
    if report.skipped and os.environ.get("CI"):
        is_expected_failure = vars(report).pop("wasxfail", None) is not None
        reason = "xfail" if is_expected_failure else report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(NO_HARDWARE):
            report.outcome, report.longrepr = "failed", f"In CI a skip is a failure: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
