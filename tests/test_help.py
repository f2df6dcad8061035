"""`--help` shows what most users need first, and leaves nothing out."""

import re
import subprocess
import sys

import click
import options_page
import pytest
from click.testing import CliRunner
from support import ROOT

from corpusmill._cli.main import app

COMMANDS = dict(options_page.commands())


def sections(*words):
    """Return the commands or flags under each title of a help page, in their order."""
    done = CliRunner().invoke(app, [*words, "--help"], catch_exceptions=False)
    _, *parts = re.split(r"^(\S.*):$", done.output, flags=re.MULTILINE)
    return {
        title: re.findall(r"^  ([\w-]+)", body, re.MULTILINE)
        for title, body in zip(parts[::2], parts[1::2], strict=True)
    }


def test_the_commands_are_listed_in_the_order_of_the_work():
    names = [name for part in sections().values() for name in part if name[0] != "-"]
    assert sorted(names) == sorted(app.commands)
    assert names[0] == "pretrain"
    work = ["tokenizer", "prepare", "curate", "train", "finetune", "eval", "publish"]
    assert [name for name in names if name in work] == work


def test_the_usual_options_come_first_and_the_rest_in_groups():
    (title, usual), *others = sections("train").items()
    assert (title, usual[:2]) == ("Usual options", ["--model", "--out"])
    assert "--lr" in dict(others)["Model and optimizer"]
    assert others[-1] == ("General", ["--config", "--json", "-h"])


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_is_shown_once_and_the_first_section_is_short(name):
    found = list(sections(*name.split()).values())
    flags = [p.opts[0] for p in COMMANDS[name].params if isinstance(p, click.Option)]
    assert sorted(flag for part in found for flag in part) == sorted([*flags, "-h"])
    assert len(found[0]) <= 9


@pytest.mark.medium
def test_help_loads_no_heavy_library():
    program = (
        "import sys; from corpusmill._cli.main import app\n"
        "for words in [[], *([name] for name in app.commands)]:\n"
        "    app.main([*words, '--help'], standalone_mode=False)\n"
        "print({'numpy', 'torch', 'transformers', 'tokenizers', 'pyarrow'} & set(sys.modules))"
    )
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert said.splitlines()[-1] == "set()"


def test_the_page_has_each_group_once_and_says_who_takes_it():
    page = options_page.page()
    assert page.count("- `--hf-split TEXT`") == 1
    line = page.split("### Tokenizing\n\n")[1].splitlines()[0]
    assert line.startswith("For `pretrain`, `prepare`, `explain`; ")
    assert "`tokenizer` (only `--add-token`)" in line


def test_each_page_that_the_source_names_exists():
    named = {
        (page, path.name)
        for path in (ROOT / "src").rglob("*.py")
        for page in re.findall(r"\bdocs/[\w-]+\.md", path.read_text("utf-8"))
    }
    assert named
    assert sorted(pair for pair in named if not (ROOT / pair[0]).exists()) == []
