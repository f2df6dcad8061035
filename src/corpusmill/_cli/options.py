"""Turning settings classes into flags, so that a setting is declared in one place."""

import json
import types
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import Settings, flag, read_yaml, refuse_unknown

Options = dict[str, Any]
# Called with the arguments, the options and whether --json was given. Returns what --json prints.
Handler = Callable[..., dict[str, Any]]


def _simple(annotation: Any) -> Any:
    is_wrapped = get_origin(annotation) in (Annotated, Union, types.UnionType)
    return _simple(get_args(annotation)[0]) if is_wrapped else annotation


def _option(field: msgspec.structs.FieldInfo) -> click.Option:
    """Values stay strings here: the settings do the checking, and word the errors."""
    kind, about = _simple(field.type), get_args(field.type)[-1].description
    if kind is bool:
        return click.Option([flag(field.name)], is_flag=True, help=about)
    if field.default not in (None, (), msgspec.NODEFAULT):
        about += f" Default: {field.default}."
    choices = "|".join(get_args(kind)) if get_origin(kind) is Literal else None
    metavar = choices or {int: "N", float: "X"}.get(kind, "TEXT")
    is_many = get_origin(kind) is tuple
    return click.Option([flag(field.name)], metavar=metavar, multiple=is_many, help=about)


class _Command(click.Command):
    """Its help lists the options under the titles of their settings."""

    titles: dict[str | None, str]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections[self.titles.get(parameter.name, "General")].append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=24)


def command(
    group: click.Group, arguments: str, *settings: type[Settings]
) -> Callable[[Handler], Handler]:
    """Register a handler. `arguments` is as usage shows it, such as `RUN [PROMPT]`."""
    shown = {
        word.strip("[].").lower() + "s" * (word == "INPUT..."): word for word in arguments.split()
    }

    def register(handler: Handler) -> Handler:
        def run(as_json: bool, options_file: str | None = None, **given: Any) -> None:
            options = _read_config(Path(options_file)) if options_file else {}
            options |= {name: v for name, v in given.items() if v not in (None, False, ())}
            values = [options.pop(name, None) for name in shown]
            refuse_unknown(options, *settings)
            for value, word in zip(values, shown.values(), strict=True):
                if not value and not word.startswith("["):
                    raise CorpusmillError(f"{word.rstrip('.')} is needed. See --help.")
            result = handler(*values, options, as_json)
            if as_json:
                print(json.dumps(result))

        parameters: list[click.Parameter] = [
            click.Argument([name], required=False, nargs=-1 if "..." in word else 1, metavar=word)
            for name, word in shown.items()
        ]
        made = _Command(
            handler.__name__.rstrip("_"), callback=run, params=parameters, help=handler.__doc__
        )
        made.titles = {}
        for kind in settings:
            for field in msgspec.structs.fields(kind):
                if field.name not in made.titles:  # where two share a name, the first describes it
                    made.titles[field.name] = (kind.__doc__ or "Options").split(".")[0]
                    made.params.append(_option(field))
        if "config" not in made.titles:
            about = "A YAML file of options. Flags win."
            made.params.append(
                click.Option(["--config", "options_file"], metavar="FILE", help=about)
            )
        made.params.append(
            click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
        )
        group.add_command(made)
        return handler

    return register


def _read_config(path: Path) -> Options:
    found = read_yaml(path)
    return {str(name).lstrip("-").replace("-", "_"): value for name, value in found.items()}
