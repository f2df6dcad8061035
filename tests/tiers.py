"""The tiers of the test suite. This is a pytest plugin, and the script that runs the slow tier.

A test's marker gives its tier: `medium`, a slow group's name, or `thorough`. The rest are `quick`.

    python tests/tiers.py [GROUP...]   runs these slow groups, or all of them
    python tests/tiers.py --changed    runs each group whose files changed since it last passed
"""

import argparse
import hashlib
import os
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PASSED = ".ci/passed"  # This folder holds each group's digest from when it last passed.

# The files that each slow group covers, as patterns from the root or from the package (`@`).
# A group also covers the test files that use its marker, and those in EVERY_GROUP.
GROUPS = {
    "ray": "@_ray @_prepare @_curate/attributes.py @_read/sources.py @_store/folder.py "
    "@_modelzoo/command.py tests/cluster/two_nodes.py tests/stand_in_s3.py tests/raw_files.py",
    "s3": "@_base/urls.py @_base/files.py @_read @_store @_corpus.py @_prepare @_rows/plan.py "
    "@_curate/attributes.py @_train/data.py tests/stand_in_s3.py",
    "sagemaker": "@_sagemaker @_pretrain @_base/workers.py @_model @_parallel @_train "
    "examples/sagemaker tests/containers.py",
    "guides": "README.md docs/*.md examples @_cli @_api.py @_pretrain @**/settings.py "
    "@__init__.py @_corpus.py @_rows tests/stand_in_*.py tests/environments.py tests/release",
    "kills": "@_base @_store @_prepare @_rows @_model @_parallel @_train @_pretrain "
    "@_export @_modelzoo tests/ranks.py tests/training.py tests/modelzoo.py",
    "ranks": "@_base @_model @_parallel @_train @_pretrain tests/ranks.py tests/training.py",
    "learning": "@_rows @_model @_train tests/training.py",
    "compiling": "@_model @_train/step.py @_train/objectives.py tests/kernel_models.py",
    "viewer": "@_view @_base/heartbeat.py @_curate @_train/sampl*.py tests/visitors.py",
    "gguf": "@_export/gguf_files.py @_vocabulary/kinds.py",
    "templates": "@_shape @_tokenize/spans.py tests/marked.py",
}
EVERY_GROUP = "pyproject.toml constraints.txt tests/**/conftest.py tests/support.py tests/tiers.py"

# The tiers in the order in which they start, so that no long test is left to run alone at the end.
TIERS = ("thorough", "slow", "medium", "quick")


def pytest_configure(config):
    for group in GROUPS:
        config.addinivalue_line("markers", f"{group}: a group of the slow tier")


def _tier(item):
    names = {mark.name for mark in item.iter_markers()}
    if names & GROUPS.keys():
        names.add("slow")
    elif "slow" in names:
        raise pytest.UsageError(f"{item.nodeid}: in place of slow, use one of {', '.join(GROUPS)}.")
    return next((tier for tier in TIERS if tier in names), "quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """The markers are added before `-m` selects by them, and the sort comes after pytest's own."""
    for item in items:
        item.add_marker(tier := _tier(item))
        if tier == "thorough" and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(3600))  # These may download gigabytes.
    result = yield
    items.sort(key=lambda item: TIERS.index(_tier(item)))
    return result


def files_of(group):
    tests = ROOT.glob("tests/**/test_*.py")
    files = {path for path in tests if re.search(rf"mark\.{group}\b", path.read_text("utf-8"))}
    if not files:
        raise LookupError(f"No test has the marker {group}. Update the table in tests/tiers.py.")
    for pattern in f"{GROUPS[group]} {EVERY_GROUP}".replace("@", "src/corpusmill/").split():
        paths = (path for match in ROOT.glob(pattern) for path in (match, *match.rglob("*")))
        found = {path for path in paths if path.is_file() and path.suffix != ".pyc"}
        if not found:
            raise LookupError(f"{pattern} matches no file. Update the table in tests/tiers.py.")
        files |= found
    return files


def digest(group):
    whole = hashlib.sha256()
    for name in sorted(path.relative_to(ROOT).as_posix() for path in files_of(group)):
        whole.update(name.encode() + b"\0" + hashlib.sha256((ROOT / name).read_bytes()).digest())
    return whole.hexdigest() + "\n"


def has_changed(group):
    """A record that is missing or garbled counts as a change."""
    record = ROOT / PASSED / group
    return not record.is_file() or record.read_bytes() != digest(group).encode()


class _Skips(list):
    def pytest_runtest_logreport(self, report):
        if report.skipped:
            self.append(report.nodeid)


def run(groups):
    """Run the groups, and record their digests if every test has run and passed."""
    digests, skips = {group: digest(group) for group in groups}, _Skips()
    os.environ.pop("PYTEST_ADDOPTS", None)  # It could leave tests out.
    # A file's tests stay on one worker, so that only one starts its cluster or builds its inputs.
    options = ["--numprocesses", "auto", "--maxprocesses", "4", "--dist", "loadfile", "--quiet"]
    selection = ["-m", f"slow and ({' or '.join(groups)})", str(ROOT / "tests")]
    status = pytest.main([*options, *selection], plugins=[skips])
    if status or skips:
        print(f"{PASSED} is left as it was, because not every test ran and passed.")
        return status
    (ROOT / PASSED).mkdir(parents=True, exist_ok=True)
    for group, value in digests.items():
        (ROOT / PASSED / group).write_text(value)
    print(f"Commit {PASSED}, and CI will leave these groups out until their files change.")
    return status


def main(arguments):
    parser = argparse.ArgumentParser(description="Run groups of the slow tier.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--changed", action="store_true", help="only those whose files changed")
    given = parser.parse_args(arguments)
    if unknown := set(given.groups) - GROUPS.keys():
        parser.error(f"there is no group {min(unknown)}. Choose from {', '.join(GROUPS)}.")
    groups = [group for group in given.groups or GROUPS if not given.changed or has_changed(group)]
    print(f"Slow groups to run: {', '.join(groups) or 'none'}.", flush=True)
    return run(groups) if groups else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
