"""Typed settings. Each field is declared once and becomes a keyword, a flag and a YAML key."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from corpusmill._base.errors import CorpusmillError, first_line, plain_os_errors
from corpusmill._base.urls import is_url


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Fields are `Annotated[type, about("help text")]`."""


S = TypeVar("S", bound=Settings)
TAKES_URL = {"url": True}  # as the `extra` of an `out`


def about(description: str, **limits: Any) -> msgspec.Meta:
    return msgspec.Meta(description=description, **limits)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(wrong: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(wrong, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def refuse_unknown(options: Iterable[str], *kinds: type[Settings]) -> None:
    known = [name for kind in kinds for name in kind.__struct_fields__]
    for name in options:
        if name not in known:
            hint = suggestion(name, known) or f" The options are {', '.join(known)}."
            raise CorpusmillError(f"There is no option {name}.{hint}")


def chosen(settings: Settings) -> dict[str, Any]:
    """The values that are not defaults, so that a new option leaves stored keys as they are."""
    pairs = ((field, getattr(settings, field.name)) for field in msgspec.structs.fields(settings))
    return {field.name: value for field, value in pairs if value != field.default}


def build(kind: type[S], options: Mapping[str, Any]) -> S:
    """Check the options that belong to `kind`. None stands for the default."""
    values = {}
    for field in msgspec.structs.fields(kind):
        value = options.get(field.name)
        if value is not None:
            values[field.name] = _checked(field.name, value, field.type)
        elif field.required:
            raise CorpusmillError(f"{flag(field.name)} is needed.")
    return kind(**values)


def _checked(name: str, value: Any, annotation: Any) -> Any:
    bare, meta = get_args(annotation)[0], get_args(annotation)[-1]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if name == "out" and is_url(str(value)) and meta.extra != TAKES_URL:
        raise CorpusmillError(f"--out {value} is a URL. Name a folder; it may be mounted.")
    if bare == (str | None) and type(value) is int:  # YAML's `text-key: 0`
        value = str(value)
    if get_origin(bare) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        value = [str(item) if type(item) is int else item for item in items]
    if isinstance(value, str) and re.fullmatch(r"\.\d+", value):  # JSON's numbers need the 0
        value = value if str in (bare, *get_args(bare)) else f"0{value}"
    try:
        return msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError as error:
        step = expectation(bare, error)
        raise CorpusmillError(f"{flag(name)} cannot be {value}. {step}.") from None


def expectation(kind: Any, error: msgspec.ValidationError) -> str:
    for choice in (option for option in (kind, *get_args(kind)) if get_origin(option) is Literal):
        return "Choose one of " + ", ".join(get_args(choice))
    return str(error).replace("`", "")


def read_yaml(path: Path) -> dict[Any, Any]:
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
        raise CorpusmillError(f"{path} must hold keys with their values, as in `name: value`.")
    return found
