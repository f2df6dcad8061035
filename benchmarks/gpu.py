"""`gpu.py DEVICE [PART...]`: the tests and figures that need a GPU, the most important first.

It needs no network, and takes the packages that the machine lacks from build/wheels. With MINUTES
in the environment it ends within so many, and names the parts that are left. With the DEVICE cpu
all is tiny, and proves only that the script runs.
"""

import importlib.metadata
import importlib.util
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).absolute().parent.parent
WHEELS, LOGS = ROOT / "build" / "wheels", ROOT / "build" / "gpu"
PART_SECONDS = 530
LEAST_SECONDS = 60  # With less left, no part is begun.
PROBE = """
import json, hypothesis, msgspec, peft, pyarrow, pytest_timeout, sklearn, torch, transformers
gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
versions = [f"{module.__name__} {module.__version__}" for module in (torch, transformers, peft)]
print(json.dumps([gpu and gpu.name, gpu.total_memory if gpu else 0, versions]))
"""


class Part(NamedTuple):
    arguments: tuple[str, ...]  # They are Python's.
    is_timed: bool = False  # It must have the machine to itself.
    compiles: bool = False  # Its tests are spread over the cores.


def tests(file, word, **traits):
    path = ROOT / "tests" / "gpu" / file
    return Part(("-m", "pytest", "-q", "--tb=short", str(path), "-k", word), **traits)


def parts_for(device):
    commands = ("sample", "eval", "finetune", "lora", "large", "transfer", "dpo")
    script = ("-m", "benchmarks.training.gpu_speed")
    return {
        "budget": tests("test_commands.py", "test_budget", is_timed=True),
        "t4": tests("test_gpu.py", "t4", compiles=True),
        "survival": tests("test_gpu.py", "survival"),
        **{name: tests("test_commands.py", f"test_{name}") for name in commands},
        "bf16": tests("test_gpu.py", "bf16", compiles=True),
        **{name: Part((*script, device, name), is_timed=True) for name in ("speed", "recipes")},
    }


def is_installed(name):
    with suppress(importlib.metadata.PackageNotFoundError):
        return bool(importlib.metadata.version(name))
    return False


def install_missing(folder):
    """The machine's own packages stay as they are, and are the ones that get tested."""
    wheels = [x for x in sorted(WHEELS.glob("*.whl")) if not is_installed(x.name.split("-")[0])]
    options = ("--quiet", "--no-index", "--no-deps", "--no-cache-dir", "--root-user-action=ignore")
    command = [sys.executable, "-m", "pip", "install", *options, "--target", folder, *wheels]
    if wheels and subprocess.run(command).returncode:
        version = "{}.{}".format(*sys.version_info)
        sys.exit(f"{WHEELS} does not suit this Python. Run `make gpu-wheels GPU_PYTHON={version}`.")


def probe(device):
    """Say what the machine has, and return its GPU's memory."""
    found = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    if found.returncode:
        sys.exit(
            f"{found.stderr.strip().splitlines()[-1]}. Install it. Without a network, run "
            "`make gpu-wheels` elsewhere, and bring build/wheels."
        )
    name, memory, versions = json.loads(found.stdout.splitlines()[-1])
    if device != "cpu" and not name:
        sys.exit(f"{versions[0]} finds no GPU. To try the script, give DEVICE=cpu.")
    print(", ".join([name or "No GPU", *versions]), flush=True)
    return memory


class Runner:
    """Runs parts, and reports each as it ends. A part's processes end with it."""

    def __init__(self, deadline, side_by_side):
        self._deadline, self._side_by_side = deadline, side_by_side
        self._running = set()
        self.outcomes = {}

    def run(self, parts):
        for is_timed, group in groupby(parts.items(), lambda item: item[1].is_timed):
            with ThreadPoolExecutor(1 if is_timed else self._side_by_side) as pool:
                try:
                    list(pool.map(lambda item: self._run_part(*item), group))
                except BaseException:
                    self._deadline = 0
                    for process in list(self._running):
                        end(process)
                    raise

    def _run_part(self, name, part):
        began, log = time.monotonic(), LOGS / f"{name}.log"
        seconds = min(PART_SECONDS, self._deadline - began)
        if seconds < LEAST_SECONDS:
            return
        command = [sys.executable, *part.arguments]
        if part.compiles and self._side_by_side > 1 and importlib.util.find_spec("xdist"):
            command += ["--numprocesses", str(self._side_by_side)]
        with log.open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file, process_group=0, cwd=ROOT)
        self._running.add(process)
        try:
            outcome = "FAILED" if process.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
        end(process)
        self._running.remove(process)
        self.outcomes[name] = outcome
        lines = log.read_text(errors="replace").splitlines()
        shown = [line for line in lines if line.startswith("| ")]
        if outcome != "done":
            shown += [line[:200] for line in lines[-20:] if not line.startswith("| ")]
        title = f"\nPart {name}: {outcome} after {time.monotonic() - began:.0f} s."
        print("\n".join([title, *shown]), flush=True)


def end(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def main(device, *names):
    deadline = time.monotonic() + 60 * float(os.environ.get("MINUTES") or math.inf)
    parts = parts_for(device)
    if unknown := set(names) - set(parts):
        sys.exit(f"There is no part {min(unknown)}. Choose from {', '.join(parts)}.")
    parts = {name: parts[name] for name in names or parts}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    LOGS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as packages:
        install_missing(packages)
        sys.path.append(packages)
        paths = [str(ROOT / "src"), packages, *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        os.environ.update(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1", CORPUSMILL_TEST_DEVICE=device)
        # A part may take four cores, and as much memory as a T4 has.
        room = min(len(os.sched_getaffinity(0)) // 4, probe(device) // 20_000_000_000)
        runner = Runner(deadline, max(1, room))
        runner.run(parts)
    summary = [f"{name} {runner.outcomes.get(name, 'not begun')}" for name in parts]
    print(f"\nParts: {', '.join(summary)}. Their whole output is in {LOGS.relative_to(ROOT)}.")
    if left := [name for name in parts if runner.outcomes.get(name) != "done"]:
        sys.exit(f'To go on: make gpu DEVICE={device} PARTS="{" ".join(left)}"')


if __name__ == "__main__":
    main(*sys.argv[1:])
