"""The package as a user gets it: built, and installed far from the checkout."""

import json
import shlex
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path
from urllib.request import urlopen

import pytest
from environments import Environment, build
from packaging.requirements import Requirement
from support import ROOT, kill

PACKAGE = ROOT / "src" / "corpusmill"


def names_in(folder):
    paths = (p for p in folder.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return {path.relative_to(folder).as_posix() for path in paths}


@pytest.fixture
def git_url():
    """Of the work tree as it is now, committed or not."""
    copy = Path("repository").absolute()
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".git", ".venv*", "build", ".*_cache")
    )
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ("init --quiet", "add --all", "commit --quiet --no-gpg-sign --message all"):
        subprocess.run([*git, *command.split()], check=True)
    return f"git+{copy.as_uri()}"


@pytest.fixture
def fresh(dummy_aws):
    environment = Environment("environment")
    environment.variables |= dummy_aws | {"RAY_USAGE_STATS_ENABLED": "0"}
    return environment


def advice(environment, *arguments):
    """The command with which a refusal ends."""
    message = environment.run("corpusmill", *arguments, status=2).stderr
    assert "Traceback" not in message
    return shlex.split(message.splitlines()[-1])


def needs(text, tokenizer):
    """By module, a command that needs its extra and no other."""
    prepare = ["prepare", "--tokenizer", tokenizer, "--out", "corpus"]
    return {
        "s3fs": [*prepare, "s3://bucket/text.jsonl"],
        "datasets": [*prepare, f"hf://{text.parent}"],
        "ray": [*prepare, text, "--ray", "local"],
    }


def page_of(environment, target):
    command = ["corpusmill", "view", target, "--no-browser", "--json", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "env": environment.variables}
    viewer = subprocess.Popen(command, start_new_session=True, **pipes)
    try:
        url = json.loads(viewer.stdout.readline())["url"]
        names = [*names_in(PACKAGE / "_view" / "page"), "api/about"]
        return {name: urlopen(url + name).read() for name in names}
    finally:
        kill(viewer)


@pytest.mark.thorough
@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_install_pretrains_and_views(request, source, fresh, prose_file, bpe):
    if source == "wheel":
        fresh.borrow("numpy", "pyarrow", "h5py")
    fresh.install(request.getfixturevalue(source))
    place = fresh.run(fresh.python, "-c", "import corpusmill; print(corpusmill.__file__)").stdout
    assert Path(place.strip()).is_relative_to(fresh.packages)
    for module, arguments in needs(prose_file, bpe).items():
        assert Requirement(advice(fresh, *arguments)[-1]).name == module

    pretrain = ["pretrain", prose_file, "--model", "gpt2", "--size", "tiny", "--out", "run"]
    pretrain += ["--vocab-size", 400, "--steps", 2, "--batch-size", 2, "--json"]
    install = advice(fresh, *pretrain)
    if source == "wheel":
        fresh.borrow("torch", "sympy", "networkx", "transformers")
    fresh.run(*install)
    assert json.loads(fresh.run("corpusmill", *pretrain).stdout)["status"] == "finished"

    page = page_of(fresh, "run")
    assert json.loads(page.pop("api/about"))
    assert page == {name: (PACKAGE / "_view" / "page" / name).read_bytes() for name in page}


@pytest.mark.thorough
def test_each_missing_extra_is_installed_by_the_command_that_it_names(
    fresh, wheel, corpus_path, prose_file, bpe
):
    fresh.install(wheel)
    train = ["train", corpus_path, "--model", "gpt2", "--size", "tiny", "--out", "run"]
    training = {"transformers": train, "torch.utils.tensorboard": [*train, "--tensorboard"]}
    for module, arguments in (needs(prose_file, bpe) | training).items():
        fresh.run(*advice(fresh, *arguments))
        fresh.run(fresh.python, "-c", f"import {module}")


@pytest.mark.medium
def test_the_archives_hold_what_they_should(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {f"corpusmill/{name}" for name in names_in(PACKAGE)}

    with tarfile.open(build("sdist", "sdist")) as archive:
        archive.extractall("unpacked", filter="data")
    (unpacked,) = Path("unpacked").iterdir()
    assert {path.name for path in unpacked.iterdir()} == {
        *("src", "docs", "examples", "README.md", "LICENSE"),
        *("pyproject.toml", "PKG-INFO", ".gitignore"),
    }
    assert build("wheel", "again", unpacked).read_bytes() == wheel.read_bytes()
