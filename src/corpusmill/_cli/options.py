"""Building click commands from `Options` classes, so that no flag is declared a second time."""

import json
import types
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click

from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.ownership import RUN_MARKER
from corpusmill._base.settings import (
    Options,
    Setting,
    flag,
    parse_yaml,
    refuse_two_values,
    refuse_unknown,
    settings_of,
)
from corpusmill._cli.help_pages import SectionedCommand
from corpusmill._run.recipe import LENGTHS

# The options as they were typed. The Python function that a handler calls parses them.
Keywords = dict[str, Any]
# A handler takes the arguments, the keywords and whether --json was given. It returns the result.
Handler = Callable[..., dict[str, Any]]


def _bare_type(annotation: Any) -> Any:
    """Strip a type of its limits and of `| None`."""
    is_wrapped = get_origin(annotation) in (Annotated, Union, types.UnionType)
    return _bare_type(get_args(annotation)[0]) if is_wrapped else annotation


def _option(setting: Setting) -> click.Option:
    """Values stay strings here, because `parse` checks them and words the errors."""
    kind = str if setting.traits.quantity else _bare_type(setting.type)
    flags, description = [*map(flag, setting.names), setting.name], setting.description
    if kind is bool:
        return click.Option(flags, is_flag=True, help=description)
    is_many = get_origin(kind) is tuple
    if is_many:
        description += " Repeatable."
    if setting.default not in (None, ()):
        description += f" Default: {setting.written_default}."
    choices = "|".join(get_args(kind)) if get_origin(kind) is Literal else None
    metavar = choices or {int: "N", float: "X"}.get(kind, "TEXT")
    return click.Option(flags, metavar=metavar, multiple=is_many, help=description)


def takes_one_value(parameter: click.Parameter) -> bool:
    return isinstance(parameter, click.Option) and not (parameter.is_flag or parameter.multiple)


class _Command(SectionedCommand):
    """A command that refuses two values for an option that takes one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click keeps an option's last value, so a copy in which all may be repeated reads too."""
        typed = list(args)
        rest = super().parse_args(ctx, args)
        options = [option for option in self.params if isinstance(option, click.Option)]
        copies: list[click.Parameter] = [
            o if o.is_flag else click.Option([*o.opts, str(o.name)], multiple=True) for o in options
        ]
        copy = click.Command(self.name, params=copies)
        found = copy.make_context(self.name, typed, resilient_parsing=True).params
        for option in options:
            if takes_one_value(option) and (values := found[str(option.name)]):
                refuse_two_values(option.opts[0], values)
        return rest


def command(
    group: click.Group, usage: str, kind: type[Options] = Options, usual: str = ""
) -> Callable[[Handler], Handler]:
    """Register a handler as a command. `usage` gives its arguments, such as `RUN [PROMPT]`.

    `usual` names the few settings that its help shows first.
    """
    arguments = dict(map(_name_and_word, usage.split()))
    settings = settings_of(kind)
    lengths = {setting.name for setting in settings}.intersection(LENGTHS)

    def register(handler: Handler) -> Handler:
        def run(as_json: bool, options_file: str | None = None, **given: Any) -> None:
            flags = {name: v for name, v in given.items() if v not in (None, False, ())}
            keywords = _read_config(Path(options_file), settings) if options_file else {}
            if flags.keys() & lengths:  # A flag wins even over a length of another kind.
                keywords = {name: v for name, v in keywords.items() if name not in lengths}
            keywords |= flags
            values = [keywords.pop(name, None) for name in arguments]
            # A key such as `quiet` must not pass from a file to the function's own parameters.
            refuse_unknown(keywords, (name for setting in settings for name in setting.names))
            for value, word in zip(values, arguments.values(), strict=True):
                if not value and not word.startswith("["):
                    raise CorpusmillError(f"{word.rstrip('.')} is needed. See --help.")
                if "..." not in word and not isinstance(value, str | None):
                    raise CorpusmillError(
                        f"{options_file}: {word.strip('[]')} is one text, not {value!r:.60}. "
                        "Write it without brackets, or in quotes."
                    )
            result = handler(*values, keywords, as_json)
            if as_json:
                with explain_os_errors("The standard output"):
                    print(json.dumps(result), flush=True)

        name, parameters = handler.__name__.rstrip("_"), _parameters(arguments, settings)
        made = _Command(name, callback=run, params=parameters, help=handler.__doc__)
        made.settings, made.usual = settings, usual.split()
        group.add_command(made)
        return handler

    return register


def _name_and_word(argument: str) -> tuple[str, str]:
    """The name is the argument's key in a --config file. In `run=MODEL`, it is not the word."""
    name, _, word = argument.rpartition("=")
    return name or word.strip("[].").lower(), word


def _parameters(arguments: dict[str, str], settings: tuple[Setting, ...]) -> list[click.Parameter]:
    parameters: list[click.Parameter] = [
        click.Argument([name], required=False, nargs=-1 if "..." in word else 1, metavar=word)
        for name, word in arguments.items()
    ]
    parameters += map(_option, settings)
    if all(setting.name != "config" for setting in settings):
        about = "A YAML file of options. Flags win."
        parameters.append(click.Option(["--config", "options_file"], metavar="FILE", help=about))
    as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
    return [*parameters, as_json]


def _read_config(path: Path, settings: tuple[Setting, ...]) -> Keywords:
    import yaml

    if path.name == RUN_MARKER:
        raise CorpusmillError(f"{path} is a run's state. Give the options.yaml beside it.")
    main_names = {name: setting.name for setting in settings for name in setting.names}

    def keyword(key: object) -> str:
        name = str(key).lstrip("-").replace("-", "_")
        return main_names.get(name, name)

    with explain_os_errors(path):
        data = path.read_bytes()  # It may be a pipe, which can be read only once.
    found = parse_yaml(data, path)
    lines: dict[str, int] = {}
    # YAML's loader would keep the last of two equal keys without a word.
    root = yaml.compose(data, yaml.SafeLoader)
    for key, _ in root.value if root and found else ():
        name, line = keyword(key.value), key.start_mark.line + 1
        if name in lines:
            raise CorpusmillError(
                f"{path} has {key.value} in lines {lines[name]} and {line}. Give it once; "
                "several values are written as [a, b]."
            )
        lines[name] = line
    return {keyword(name): value for name, value in found.items()}
