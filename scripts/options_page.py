"""Write the commands and options in docs/options.md from the command line's own help.

Only what stands between a pair of markers is replaced. The rest of the page is written by hand.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

import corpusmill
from corpusmill._base.settings import Settings, flag
from corpusmill._cli.help_pages import STAGES, SectionedCommand, summary
from corpusmill._cli.main import app

TARGET = Path(__file__).parent.parent / "docs" / "options.md"
FUNCTIONS = {"tokenizer": "train_tokenizer"}

# It maps the name of a setting to its option, for one group in one command.
Taken = dict[str, click.Option]


def commands() -> Iterator[tuple[str, click.Command]]:
    for name in (name for stage in STAGES.values() for name in stage):
        command = app.commands[name]
        if isinstance(command, click.Group):
            yield from ((f"{name} {word}", below) for word, below in command.commands.items())
        else:
            yield name, command


def row(*cells: str) -> str:
    return " | ".join(cell.replace("|", r"\|") for cell in cells).rstrip()


def as_text(text: str) -> str:
    """Markdown would take these for a tag, emphasis or an escape."""
    return re.sub(r"[\\<*]", r"\\\g<0>", text)


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def call_of(command: str) -> str:
    name = FUNCTIONS.get(command, command)
    if name not in corpusmill.__all__:
        return "None"
    parameters = inspect.signature(getattr(corpusmill, name)).parameters.values()
    positional = (p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    return f"`{name}({', '.join(positional)})`"


def table_of_commands() -> Iterator[str]:
    yield from (row("Command", "What it does", "Python"), row("---", "---", "---"))
    for name, command in commands():
        # A command keeps the help option of its first context, so this has the program's settings.
        context = click.Context(command, **app.context_settings)
        usage = " ".join([name, *command.collect_usage_pieces(context)[1:]])
        yield row(f"`{usage}`", as_text(summary(command)), call_of(name))


def groups() -> dict[type[Settings], dict[str, Taken]]:
    """Return, for each group of settings, what each command takes of it."""
    found: dict[type[Settings], dict[str, Taken]] = defaultdict(lambda: defaultdict(dict))
    for name, command in commands():
        options = {p.name: p for p in command.params if isinstance(p, click.Option)}
        for setting in command.settings if isinstance(command, SectionedCommand) else ():
            found[setting.group][name][setting.name] = options[setting.name]
    return found


def with_defaults(group: type[Settings], takers: dict[str, Taken]) -> Taken:
    """Return each option as the commands have it that do not choose its default themselves."""
    return {
        name: max(versions, key=lambda option: len(option.help or ""))
        for name in group.__struct_fields__
        if (versions := [taken[name] for taken in takers.values() if name in taken])
    }


def difference(taken: Taken, whole: Taken) -> str:
    """Say how a command's part of a group differs from the whole, in the fewest words."""
    lacking = [name for name in whole if name not in taken]
    own = [name for name in taken if taken[name].help != whole[name].help]
    parts = []
    if len(taken) < len(lacking):
        parts.append(f"only {listed(map(flag, taken))}")
    elif lacking:
        parts.append(f"without {listed(map(flag, lacking))}")
    if own:
        parts.append(f"other defaults for {listed(map(flag, own))}")
    return f" ({'; '.join(parts)})" if parts else ""


def list_of_options() -> Iterator[str]:
    for group, takers in groups().items():
        whole, alike = with_defaults(group, takers), defaultdict(list)
        for name, taken in takers.items():
            alike[difference(taken, whole)].append(name)
        users = "; ".join(listed(alike[how]) + how for how in sorted(alike, key=len))
        yield from (f"### {group.title()}", "", f"For {users}.", "")
        for option in whole.values():
            value = "" if option.is_flag else f" {option.metavar}"
            yield f"- `{', '.join(option.opts)}{value}`: {as_text(option.help or '')}"
        yield ""


def page() -> str:
    text = TARGET.read_text("utf-8")
    for name, lines in (("commands", table_of_commands()), ("options", list_of_options())):
        start, end = f"<!--generated:{name}-->", f"<!--end:{name}-->"
        before, rest = text.split(start)
        body = "\n".join(lines).strip()
        text = f"{before}{start}\n\n{body}\n\n{rest[rest.index(end) :]}"
    return text


if __name__ == "__main__":
    TARGET.write_text(page(), "utf-8")
