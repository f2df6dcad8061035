"""`benchmarks/gpu.py` itself, with parts that need no GPU."""

import importlib.util
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import ROOT, wait_for

pytestmark = pytest.mark.medium


@pytest.fixture
def script(monkeypatch):
    spec = importlib.util.spec_from_file_location("gpu_script", ROOT / "benchmarks" / "gpu.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(module, "LOGS", Path.cwd())
    monkeypatch.setattr(module, "WHEELS", Path.cwd())
    return module


def test_no_part_stops_the_rest_until_the_time_is_up(script, capsys):
    programs = {
        "failing": "raise SystemExit('It broke.')",
        "passing": "print('noise'); print('| a figure |')",
        "endless": "import subprocess as s; p = s.Popen(['sleep', '600']); print(p.pid); p.wait()",
        "late": "",
    }
    script.LEAST_SECONDS = 0.5
    runner = script.Runner(time.monotonic() + 4, 1)
    runner.run({name: script.Part(("-uc", program)) for name, program in programs.items()})
    assert runner.outcomes == {"failing": "FAILED", "passing": "done", "endless": "OUT OF TIME"}
    printed = capsys.readouterr().out
    assert "It broke." in printed
    assert "| a figure |" in printed
    assert "noise" not in printed
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(Path("endless.log").read_text()))
        assert wait_for(lambda: child.status() == psutil.STATUS_ZOMBIE)


def test_only_the_wheels_that_the_machine_lacks_are_installed(script):
    for name in ("absent_package", "pytest"):
        with zipfile.ZipFile(f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(f"{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
            wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    script.install_missing("site")
    assert [path.name for path in Path("site").glob("*.py")] == ["absent_package.py"]
