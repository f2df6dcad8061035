"""The suite's own machinery: skips, areas, time limits and stray processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import ROOT, wait_for
from tiers import NO_HARDWARE


def run_suite(suite, **variables):
    """Run pytest on these files with our plugins, as a background job, where SIGINT is ignored."""
    for name, text in suite.items():
        Path(name).write_text(text)
    Path("pytest.ini").write_text("[pytest]\nmarkers =\n medium\n quick")
    for name in ("tiers.py", "watchdog.py"):
        shutil.copy(ROOT / "tests" / name, name)
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", sys.executable, "-m", "pytest", "-rA"]
    command += ["-p", "pytest_timeout", "-p", "tiers", "-p", "watchdog"]
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    env = os.environ | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=90)


@pytest.mark.medium
@pytest.mark.parametrize(
    ("code", "is_allowed"),
    [
        ("def test(): pytest.skip('no Chromium')", False),
        ("@pytest.mark.skipif(True, reason='no Hub')\ndef test(): pass", False),
        ("pytest.importorskip('not_installed')", False),
        ("@pytest.mark.xfail\ndef test(): assert False", False),
        (f"def test(): pytest.skip('{NO_HARDWARE} a GPU')", True),
        (f"pytest.skip('{NO_HARDWARE} a GPU', allow_module_level=True)", True),
    ],
)
def test_in_ci_only_absent_hardware_excuses_a_test(code, is_allowed):
    suite = {"test_one.py": f"import pytest\n{code}", "test_other.py": "def test(): pass"}
    assert run_suite(suite, CI="").returncode == 0
    done = run_suite(suite, CI="true")
    assert (done.returncode == 0) is is_allowed
    assert ("In CI a skip is a failure" in done.stdout) is not is_allowed


def test_an_area_is_a_folder_or_a_file_of_tests():
    def planned(area):
        command = ["make", "--dry-run", "--directory", ROOT, "test", f"AREA={area}"]
        return subprocess.run(command, capture_output=True, text=True)

    assert " tests/read tests/test_export.py tests/train/test_resume.py\n" in (
        planned("read export resume").stdout
    )
    assert "There is no area reed" in planned("reed").stderr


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
    said = run_suite({"test_suite.py": SUITE}).stdout
    assert "PASSED test_suite.py::test_ctrl_c" in said
    assert "FAILED test_suite.py::test_hangs - Failed: Timeout" in said
    assert "ERROR test_suite.py::test_hangs - Failed: Timeout" in said
    assert "This test starts a process. Mark it `medium`." in said
    pids = [int(os.readlink(f"{name}.pid")) for name in ("child", "teardown", "orphan")]
    for pid in pids:
        wait_for(lambda pid=pid: is_gone(pid))
