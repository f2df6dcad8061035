"""The layout of `--help`: what most users need comes first, and the rest follows under titles."""

from collections.abc import Sequence

import click

from corpusmill._base.settings import Setting

USUAL, GENERAL = "Usual options", "General"
# The commands are in the order of a user's work.
STAGES = {
    "From text to a model": ("pretrain",),
    "The same, step by step": ("tokenizer", "prepare", "curate", "show", "train", "view"),
    "Using a model": ("finetune", "eval", "sample", "chat", "search", "export", "publish"),
    "Looking after the work": ("explain", "cache", "doctor"),
    "Other platforms": ("cerebras", "sagemaker"),
}


class Program(click.Group):
    """A group whose help lists its commands by stage."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, names in STAGES.items():
            with formatter.section(title):
                formatter.write_dl([(n.ljust(width), summary(self.commands[n])) for n in names])


class SectionedCommand(click.Command):
    """A command whose help lists its usual options, and then the others by their groups."""

    settings: Sequence[Setting] = ()
    usual: Sequence[str] = ()

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (p for p in self.get_params(ctx) if isinstance(p, click.Option))
        rows = {option.name: row for option in options if (row := option.get_help_record(ctx))}
        sections = {USUAL: [rows.pop(name) for name in self.usual]}
        for setting in self.settings:
            if setting.name in rows:
                sections.setdefault(setting.group.title(), []).append(rows.pop(setting.name))
        sections[GENERAL] = list(rows.values())
        for title, members in sections.items():
            if members:
                with formatter.section(title):
                    formatter.write_dl(members, col_max=24)


def summary(command: click.Command) -> str:
    """Return the first sentence of a command's help. Click's own default would cut it short."""
    return command.get_short_help_str(limit=len(command.help or ""))
