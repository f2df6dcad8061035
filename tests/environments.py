"""Fresh virtual environments, for what depends on how corpusmill is installed."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from support import ROOT


class Environment:
    """It sees neither the checkout nor the packages of the tests' own environment."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.bin = Path(folder).absolute() / "bin"
        self.python = self.bin / "python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.bin.parent}))
        self.variables = {name: v for name, v in os.environ.items() if name != "PYTHONPATH"}
        self.variables |= {"PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}"}
        self.variables |= {"PIP_COMPILE": "0", "PIP_CONSTRAINT": str(ROOT / "constraints.txt")}
        self.borrow("pip")

    def borrow(self, *names):
        """Link large packages' files in. pip still checks their versions and requirements."""
        for package in map(importlib.metadata.distribution, names):
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                source, target = Path(package.locate_file(top)), self.packages / top
                if source.is_dir():
                    shutil.copytree(source, target, copy_function=_link, dirs_exist_ok=True)
                else:
                    _link(source, target)

    def run(self, *command, status=0):
        command = [str(word) for word in command]
        done = subprocess.run(
            command, env=self.variables, capture_output=True, text=True, timeout=1200
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def install(self, *arguments):
        self.run(self.python, "-m", "pip", "install", "--quiet", *arguments)


def _link(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def build(target, out, source=ROOT):
    """A wheel or an sdist, in a folder that holds nothing else."""
    out = Path(out).absolute()
    command = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", out]
    subprocess.run(command, cwd=source, check=True)
    (made,) = out.iterdir()
    return made
