"""The real llama.cpp and Ollama, from the PATH or else conda-forge, each on a port of its own."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from ranks import free_port
from support import ROOT, wait_for


def program(name):
    if found := shutil.which(name):
        return found
    package, folder = ("ollama", "ollama") if name == "ollama" else ("llama.cpp", "llama")
    prefix = ROOT / f".venv-{folder}"
    if not (prefix / "bin").exists():
        if not shutil.which("micromamba"):
            pytest.skip(f"It needs {package} on the PATH, or micromamba to install it.")
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
        subprocess.run([*create, "--channel", "conda-forge", f"{package}=*=cpu*"], check=True)
    return prefix / "bin" / name


def run(name, *arguments, env=None):
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, input=b"", env=env, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(errors="replace")  # An output may be cut within a character.


@contextmanager
def _serving(command, port, health, env=None):
    """Yield a function that posts its keywords to a route, and returns the answer."""

    def ask(route, **body):
        data = json.dumps(body).encode() if body else None
        headers = {"Content-Type": "application/json"}
        request = Request(f"http://127.0.0.1:{port}{route}", data, headers)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    def is_up():
        try:
            return ask(health)
        except OSError:
            return time.sleep(0.05)

    server = subprocess.Popen(list(map(str, command)), env=env)
    try:
        assert wait_for(is_up, lambda: server.poll() is None)
        yield ask
    finally:
        server.terminate()
        server.wait()


def llama_server(file):
    port = free_port()
    flags = ["-m", file, "--host", "127.0.0.1", "--port", port, "-t", 1, "-np", 1, "--offline"]
    return _serving([program("llama-server"), *flags], port, "/health")


@contextmanager
def ollama_server(home):
    """Yield its function for requests, and the environment in which `ollama` finds it."""
    port = free_port()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    env |= {"OLLAMA_MODELS": str(Path(home, "models")), "OLLAMA_NO_CLOUD": "1"}
    env |= {"OLLAMA_MAX_LOADED_MODELS": "1"}
    with _serving([program("ollama"), "serve"], port, "/api/version", env) as ask:
        yield ask, env
