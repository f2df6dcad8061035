"""Write docs/options.md from the command line's own help, so that the two cannot differ."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import click

from corpusmill._cli.main import app

Row = tuple[str, str]

HEAD = """# All options

`make keywords` writes this page from the code, and `corpusmill COMMAND --help` prints the same.
In Python and in a `--config` file the options [have the same names](reference.md#options).
"""


def commands(group: click.Group, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def groups_of(command: click.Command) -> dict[str, tuple[Row, ...]]:
    groups: dict[str, tuple[Row, ...]] = defaultdict(tuple)
    for option in command.params:
        if isinstance(option, click.Option):
            title = getattr(command, "titles", {}).get(option.name, "General")
            value = "" if option.is_flag else f" {option.metavar or 'TEXT'}"
            groups[title] += ((", ".join(option.opts) + value, option.help or ""),)
    return groups


def as_text(text: str) -> str:
    """Markdown would take these for a cell's end, a tag or an escape."""
    return re.sub(r"[\\|<*]", r"\\\g<0>", text)


def page() -> str:
    """A group of options stands under the first command that has it, and the others link there."""
    lines, first_with = [HEAD], {}
    for name, command in commands(app):
        usage = command.collect_usage_pieces(click.Context(command))[1:]
        lines += [f"## {name}", "", f"`{' '.join(['corpusmill', name, *usage])}`", ""]
        lines += [as_text(" ".join((command.help or "").split())), ""]
        shared = defaultdict(list)
        for title, rows in groups_of(command).items():
            if first_with.setdefault((title, rows), name) != name:
                shared[first_with[title, rows]].append(f"*{title}*")
                continue
            lines += [f"| {title} | |", "| --- | --- |"]
            for flags, description in rows:
                lines.append("| `" + flags.replace("|", r"\|") + f"` | {as_text(description)} |")
            lines.append("")
        for other, titles in shared.items():
            lines += [f"As for [{other}](#{other.replace(' ', '-')}): {'; '.join(titles)}.", ""]
    return "\n".join(lines)


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs" / "options.md").write_text(page(), "utf-8")
