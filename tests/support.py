"""Helpers that many tests use."""

import functools
import gc
import io
import json
import os
import random
import runpy
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stderr, suppress
from pathlib import Path
from unittest import mock

import forks
import pytest
import tokenizers

import corpusmill

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "corpora"
COMMAND = [sys.executable, "-m", "corpusmill"]
_IMPORT_TORCH = {
    "train",
    "pretrain",
    "finetune",
    "eval",
    "sample",
    "search",
    "chat",
    "doctor",
    "publish",
}


@functools.cache
def prose():
    """Real text that every Python has: its documentation, a few paragraphs to a document."""
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
    paragraphs = [" ".join(p.split()) for p in paragraphs if len(p) > 40]
    return ["\n".join(paragraphs[i : i + 2]) for i in range(0, len(paragraphs), 2)]


def sentences(count, seed=0):
    """Distinct texts that do not depend on the Python version."""
    rng = random.Random(seed)
    words = "the a of class object name value is not when Türkçe ılık called returns 42 list"
    return [
        f"{i} " + " ".join(rng.choices(words.split(), k=rng.randint(5, 40))) for i in range(count)
    ]


def write_jsonl(path, texts, mode="w"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode, encoding="utf-8") as file:
        for text in texts:
            record = {"text": text} if isinstance(text, str) else text
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
    return path


def copy_as_chat_model(model, folder):
    turns = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    asking = "{% if add_generation_prompt %}assistant:\n{% endif %}"
    Path(shutil.copytree(model, folder), "chat_template.jinja").write_text(turns + asking)


def settle():
    """Let the clock tick, so that files just written may be vouched for by their times."""
    time.sleep(0.03)


@functools.cache
def reference(folder):
    return tokenizers.Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))


def texts_of(corpus):
    """Byte-level BPE loses nothing, so decoding shows exactly what was read."""
    decode = reference(corpus.tokenizer_path).decode
    return [decode(ids.tolist(), skip_special_tokens=False) for ids in corpus]


def prepare(inputs, tokenizer, out="corpus", **options):
    return corpusmill.prepare(inputs, tokenizer, out, **{"workers": 1, "quiet": True} | options)


def refusal(function, *args, **kwargs):
    with pytest.raises(corpusmill.CorpusmillError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def cli(*args, status=0, fresh=False, **kwargs):
    """Run the command in a process. One that needs torch is forked, unless it must be `fresh`."""
    args = [str(arg) for arg in args]
    if args[0] in _IMPORT_TORCH and not fresh:
        done = forks.run_command(args, timeout=300, **kwargs)
    else:
        pipes = {"capture_output": True, "text": True}
        done = subprocess.run([*COMMAND, *args], timeout=300, **pipes, **kwargs)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def refused_command(*args):
    """Run the command in this process, expect status 2, and return what it wrote to stderr."""
    said = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["corpusmill", *map(str, args)]),
        # The command tunes malloc and the collector, which must not affect later tests.
        mock.patch.dict(os.environ, GLIBC_TUNABLES=""),
        redirect_stderr(said),
        ExitStack() as afterwards,
    ):
        afterwards.callback(gc.set_threshold, *gc.get_threshold())
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("corpusmill", run_name="__main__")
    assert ended.value.code == 2, said.getvalue()
    assert "Traceback" not in said.getvalue()
    return said.getvalue()


def start(*args):
    """In a process group of its own, so that it can be killed together with its workers."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, args)], start_new_session=True, **pipes)


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def wait_for(condition, is_running=lambda: True):
    """False if what it waits on ends first."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        if not is_running():
            return False
        time.sleep(0.001)
    return True


def files_in(folder, but=()):
    paths = (p for p in Path(folder).rglob("*") if p.is_file() and p.name not in but)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def chunks_in(folder="corpus"):
    return sorted(Path(folder).glob("chunks/*/*.chunk"))


def flip_a_byte(path, at=10):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 1
    Path(path).write_bytes(data)


@functools.cache
def hub_tokenizer(name):
    """A published tokenizer.json. Only CI insists on reaching the Hub."""
    from corpusmill._tokenize.locate import locate

    try:
        return locate(name)
    except corpusmill.CorpusmillError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
