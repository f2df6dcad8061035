"""Turning settings classes into flags, so that a setting is declared in one place."""

import inspect
import json
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import typer

from corpusmill._base.errors import CorpusmillError, first_line, plain_os_errors
from corpusmill._base.settings import Settings, flag, refuse_unknown

Options = dict[str, Any]
# Called with the arguments, the options, and whether to keep quiet. Returns what --json prints.
Handler = Callable[..., dict[str, Any]]


def _simple(annotation: Any) -> Any:
    """The type that the command line parses. The settings do the checking."""
    origin = get_origin(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return _simple(get_args(annotation)[0])
    return list[str] if origin is tuple else annotation


def _parameter(name: str, kind: Any, default: Any, info: Any) -> inspect.Parameter:
    annotation = Annotated[kind, info]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _option(field: msgspec.structs.FieldInfo, panel: str) -> inspect.Parameter:
    kind, about = _simple(field.type), get_args(field.type)[-1].description
    metavar = {int: "N", float: "X", bool: None}.get(kind, "TEXT")
    if get_origin(kind) is Literal:
        kind, about = str, f"{about} One of: {', '.join(get_args(kind))}."
    if field.default not in (None, False, (), msgspec.NODEFAULT):
        about += f" Default: {field.default}."
    info = typer.Option(flag(field.name), help=about, metavar=metavar, rich_help_panel=panel)
    return _parameter(field.name, kind | None, None, info)


def _options(settings: tuple[type[Settings], ...]) -> list[inspect.Parameter]:
    """Where two classes share a name, the first one describes it."""
    found: dict[str, inspect.Parameter] = {}
    for kind in settings:
        for field in msgspec.structs.fields(kind):
            found.setdefault(field.name, _option(field, (kind.__doc__ or "Options").split(".")[0]))
    return list(found.values())


def command(app: typer.Typer, *settings: type[Settings]) -> Callable[[Handler], Handler]:
    """Register a handler. Its parameters before `options` are the command's arguments."""

    def register(handler: Handler) -> Handler:
        own = list(inspect.signature(handler).parameters.values())
        arguments = [p for p in own if p.name not in ("options", "as_json")]
        names = [p.name for p in arguments]

        def run(config: Path | None, as_json: bool, **given: Any) -> None:
            options = _read_config(config) if config else {}
            options |= {name: value for name, value in given.items() if value not in (None, [])}
            values = [options.pop(name, None) for name in names]
            refuse_unknown(options, *settings)
            result = handler(*values, options=options, as_json=as_json)
            if as_json:
                json.dump(result, sys.stdout)
                print()

        config = typer.Option(metavar="FILE", help="A YAML file of options. Flags win over it.")
        as_json = typer.Option("--json", help="Print the result as one JSON object.")
        parameters = [
            *(p.replace(kind=p.KEYWORD_ONLY, default=None) for p in arguments),
            *_options(settings),
            _parameter("config", Path | None, None, config),
            _parameter("as_json", bool, False, as_json),
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        app.command(handler.__name__.rstrip("_"), help=inspect.getdoc(handler))(run)
        return handler

    return register


def _read_config(path: Path) -> Options:
    import yaml

    try:
        with plain_os_errors(path):
            found = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or first_line(error)
        raise CorpusmillError(f"{place}: this is not valid YAML ({cause}). Mend it.") from None
    if not isinstance(found, dict):
        raise CorpusmillError(f"{path} must hold options by name, such as `text-key: body`.")
    return {str(name).lstrip("-").replace("-", "_"): value for name, value in found.items()}


def needed(value: Any, what: str) -> Any:
    if not value:
        raise CorpusmillError(f"{what} is needed. See --help.")
    return value
