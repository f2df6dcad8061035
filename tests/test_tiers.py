"""The suite's own machinery: tiers, the choice of slow groups, time limits and stray processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tiers
from support import ROOT, wait_for


@pytest.mark.parametrize("group", tiers.GROUPS)
def test_each_path_in_the_table_of_slow_groups_matches_a_file(group):
    assert tiers.files_of(group)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project with the groups a and b. `project.runs` holds what pytest was asked to select."""
    project = SimpleNamespace(status=0, skipped=False, runs=[])

    def main(arguments, plugins):
        project.runs.append(arguments[arguments.index("-m") + 1])
        plugins[0].pytest_runtest_logreport(SimpleNamespace(skipped=project.skipped, nodeid="t"))
        return project.status

    for name in ("src/corpusmill/a/x.py", "src/corpusmill/b.py", "tests/test_a.py", "pins.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("pytest.mark.a")
    Path("tests/test_b.py").write_text("pytest.mark.b")
    monkeypatch.setattr(tiers, "ROOT", tmp_path)
    monkeypatch.setattr(tiers, "GROUPS", {"a": "@a", "b": "@b.py"})
    monkeypatch.setattr(tiers, "EVERY_GROUP", "pins.txt")
    monkeypatch.setattr(pytest, "main", main)
    return project


@pytest.mark.parametrize(
    ("changed", "groups"),
    [
        ("src/corpusmill/a/x.py", "a"),
        ("src/corpusmill/a/new.py", "a"),
        ("tests/test_b.py", "b"),
        (".ci/passed/b", "b"),
        ("pins.txt", "a or b"),
        ("src/corpusmill/other.py", None),
    ],
)
def test_a_slow_group_runs_again_only_when_its_files_change(project, changed, groups):
    tiers.main(["--changed"])
    with open(changed, "a") as file:
        file.write("\n# More.")
    tiers.main(["--changed"])
    tiers.main(["--changed"])
    assert project.runs == [f"slow and ({run})" for run in ("a or b", groups) if run]


@pytest.mark.parametrize(("status", "skipped"), [(1, False), (0, True)])
def test_a_group_that_fails_or_skips_is_not_recorded(project, status, skipped):
    project.status, project.skipped = status, skipped
    assert tiers.main(["a"]) == status
    assert tiers.has_changed("a")


def test_a_path_that_matches_no_file_is_an_error(project):
    Path("src/corpusmill/a/x.py").rename("src/corpusmill/a/x.pyc")
    with pytest.raises(LookupError, match="src/corpusmill/a matches no file"):
        tiers.main(["--changed"])


SUITE = """
import os, signal, subprocess, sys, pytest

def python(code, **options):
    return subprocess.Popen([sys.executable, "-c", code], **options)

def family(name, then):
    return (
        "import os, time\\n"
        f"if pid := os.fork(): os.symlink(str(pid), '{name}.pid'); {then}\\n"
        "else: time.sleep(200)"
    )

@pytest.fixture
def slow_teardown():
    yield
    python(family("teardown", "time.sleep(200)")).wait()

@pytest.mark.medium
@pytest.mark.timeout(3)
def test_hangs(slow_teardown):
    with python(family("child", "time.sleep(200)")) as process:
        process.wait()

@pytest.mark.medium
def test_fails():
    assert python(family("orphan", "pass"), start_new_session=True).wait()

@pytest.mark.medium
def test_ctrl_c():
    assert python("import signal; signal.raise_signal(signal.SIGINT)").wait() == -signal.SIGINT

def test_unmarked():
    python("").wait()
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.medium
def test_in_a_background_job_ctrl_c_is_heard_and_a_bad_test_leaves_no_process():
    Path("test_suite.py").write_text(SUITE)
    Path("pytest.ini").write_text("[pytest]\nmarkers =\n medium\n quick")
    for name in ("tiers.py", "watchdog.py"):
        shutil.copy(ROOT / "tests" / name, name)
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", sys.executable, "-m", "pytest", "-rA"]
    command += ["-p", "pytest_timeout", "-p", "tiers", "-p", "watchdog"]
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    said = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=90).stdout
    assert "PASSED test_suite.py::test_ctrl_c" in said
    assert "FAILED test_suite.py::test_hangs - Failed: Timeout" in said
    assert "ERROR test_suite.py::test_hangs - Failed: Timeout" in said
    assert "This test starts a process. Mark it `medium`." in said
    pids = [int(os.readlink(f"{name}.pid")) for name in ("child", "teardown", "orphan")]
    for pid in pids:
        wait_for(lambda pid=pid: is_gone(pid))
