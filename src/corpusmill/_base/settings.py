"""Typed options. A setting is declared once, and becomes a keyword, a flag and a YAML key.

A `Settings` class declares a group of related settings, beside the code that they configure. An
`Options` class lists the groups that one command takes:

    class ShowSettings(Settings):
        count: Annotated[int, about("How many rows to print.", ge=0)] = 2

    class ShowOptions(Options):
        show: ShowSettings
        rows: Annotated[RowSettings, Part(without=("gap",))]

    options = parse(ShowOptions, {"count": "5", "seq_len": 512})
    options.show.count, options.rows.seq_len, options.given  # 5, 512, {"count", "seq_len"}

The public functions call `parse` once, and everything below them takes its result. Settings
use msgspec, which parsing JSON needs anyway, and the command line uses click: pydantic and typer
would add 0.2 s to every command.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import msgspec

from corpusmill._base import units
from corpusmill._base.errors import CorpusmillError, explain_os_errors, first_line
from corpusmill._base.redaction import redacted_url
from corpusmill._base.urls import is_url

PositiveInt = Annotated[int, msgspec.Meta(ge=1)]

_IN_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a text"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A group of settings. The first sentence of its docstring is its title in `--help`."""

    @classmethod
    def title(cls) -> str:
        return (cls.__doc__ or "Options").split(".")[0]


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """All the settings of one command, with a field for each group."""

    # The names that the caller gave, which tells a default from the same value given on purpose.
    given: frozenset[str] = frozenset()
    # These are their values in a form that can be given again, such as "12h" for a time.
    written: tuple[tuple[str, Any], ...] = ()

    def given_in(self, group: Settings) -> dict[str, Any]:
        """Return those of a group's values that the caller gave."""
        values = msgspec.structs.asdict(group)
        return {name: value for name, value in values.items() if name in self.given}


SettingsT = TypeVar("SettingsT", bound=Settings)
OptionsT = TypeVar("OptionsT", bound=Options)
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class Part(NamedTuple):
    """Narrows a group for a command that takes only some of its settings."""

    only: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    # The command works these out when they are not given, so their usual defaults are not shown.
    own_default: tuple[str, ...] = ()


class Quantity(NamedTuple):
    """Turns a quantity as people write it, such as 2GB, into the number that the code uses."""

    parse: Callable[[Any, str], Any]  # It takes the text, and the flag for its error.
    format: Callable[[Any], str]


_WRITTEN = Annotated[str | int, "a quantity"]
BYTES = Quantity(units.parse_size, lambda size: units.format_size(size).replace(" ", ""))
SECONDS = Quantity(units.parse_duration, lambda seconds: f"{seconds / 60:g}m")


class Traits(NamedTuple):
    """What `about` was told of a setting, beside its description and limits."""

    quantity: Quantity | None
    alias: str | None
    is_path: bool
    is_local: bool


def about(
    description: str,
    *,
    quantity: Quantity | None = None,
    alias: str | None = None,
    is_path: bool = False,
    is_local: bool = False,
    **limits: Any,
) -> msgspec.Meta:
    """Describe a setting.

    `alias` is a second name for it. `is_path` tells a type checker that a `Path` will do, and
    `is_local` marks a path that cannot be a URL. `limits` are those of `msgspec.Meta`.
    """
    traits = Traits(quantity, alias, is_path or is_local, is_local)
    return msgspec.Meta(description=description, extra={"traits": traits}, **limits)


class Setting(NamedTuple):
    """One setting as a command takes it."""

    name: str
    group: type[Settings]
    type: Any
    default: Any  # It is None if there is none to show.
    description: str
    traits: Traits

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.traits.alias) if self.traits.alias else (self.name,)

    @property
    def written_default(self) -> Any:
        """The default as a user would write it."""
        quantity = self.traits.quantity
        return (
            quantity.format(self.default) if quantity and self.default is not None else self.default
        )


@cache
def _groups(kind: type[Options]) -> dict[str, tuple[type[Settings], Part]]:
    return {
        field.name: get_args(field.type) or (field.type, Part())
        for field in msgspec.structs.fields(kind)
        if field.name not in Options.__struct_fields__
    }


@cache
def _fields(group: type[Settings]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(group)


@cache
def settings_of(kind: type[Options]) -> tuple[Setting, ...]:
    """List the settings that a command takes, group by group."""
    found = []
    for group, part in _groups(kind).values():
        for field in _fields(group):
            if field.name in part.without or (part.only and field.name not in part.only):
                continue
            meta = get_args(field.type)[-1]
            default = None if field.required or field.name in part.own_default else field.default
            traits = meta.extra["traits"]
            found.append(Setting(field.name, group, field.type, default, meta.description, traits))
    return tuple(found)


def parse(kind: type[OptionsT], keywords: Mapping[str, Any]) -> OptionsT:
    """Check and convert a call's options. None stands for the default."""
    known = {name: setting for setting in settings_of(kind) for name in setting.names}
    refuse_unknown(keywords, known)
    values: dict[type[Settings], dict[str, Any]] = {
        group: {} for group, _ in _groups(kind).values()
    }
    written: dict[str, Any] = {}
    for name, value in keywords.items():
        setting, quantity = known[name], known[name].traits.quantity
        value = None if value is None else _convert(setting, flag(name), value)
        if value is None:
            continue
        if written.setdefault(setting.name, value) is not value:
            refuse_two_values(" or ".join(map(flag, setting.names)), [written[setting.name], value])
        values[setting.group][setting.name] = (
            quantity.parse(value, flag(name)) if quantity else value
        )
    for group, given in values.items():
        for field in _fields(group):
            if field.required and field.name not in given:
                raise CorpusmillError(f"{flag(field.name)} is needed.")
    groups = {name: group(**values[group]) for name, (group, _) in _groups(kind).items()}
    return kind(given=frozenset(written), written=tuple(written.items()), **groups)


def refuse_two_values(option: str, values: Iterable[Any]) -> None:
    """Taking the last of them would leave out the others without a word."""
    first, *others = dict.fromkeys(values)
    if others:
        raise CorpusmillError(
            f"{option} is given twice, as {redacted_url(str(first)):.60} and as "
            f"{redacted_url(str(others[0])):.60}, and takes one value. Leave one out."
        )


def show_options(kind: type[Options]) -> Callable[[FunctionT], FunctionT]:
    """Spell out a function's `**options` in its signature, which `help` and notebooks show."""

    def decorate(function: FunctionT) -> FunctionT:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=setting.written_default)
            for setting in settings_of(kind)
            for name in setting.names
            if name not in signature.parameters
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*named, *keywords])
        return function

    return decorate


def refuse_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            hint = suggestion(name, known) or f" The options are {', '.join(known)}."
            raise CorpusmillError(f"There is no option {name}.{hint}")


def _convert(setting: Setting, option: str, value: Any) -> Any:
    quantity = setting.traits.quantity
    annotation = _WRITTEN if quantity else setting.type
    bare = get_args(annotation)[0]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):  # It is a NumPy number or array.
        value = value.tolist()
    if setting.traits.is_local and is_url(str(value)):
        raise CorpusmillError(f"{option} {value} is a URL. Name a folder; it may be mounted.")
    if bare == (str | None) and type(value) is int:  # YAML reads `text-key: 0` as a number.
        value = str(value)
    if get_origin(bare) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
        value = [str(item) if type(item) is int else item for item in items]
    is_text = str in (bare, *get_args(bare))
    if not is_text and isinstance(value, str) and re.fullmatch(r"\.\d+", value):
        value = f"0{value}"  # msgspec reads numbers as JSON does, which needs the zero.
    texts = value if isinstance(value, list) else [value]
    if not setting.traits.is_path and any(_SURROGATE.search(x) for x in texts if type(x) is str):
        raise CorpusmillError(f"{option} has a byte that is not UTF-8: {value!a}. Type it again.")
    try:
        value = msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError as error:
        shown = f"{value!s:.200}"
        raise CorpusmillError(f"{option} cannot be {shown}. {expectation(bare, error)}.") from None
    if type(value) is int and abs(value) >= units.TOO_LARGE and setting.name != "seed":
        raise CorpusmillError(f"{option} is too large. Give a number of at most 18 digits.")
    return value


def expectation(kind: Any, error: msgspec.ValidationError) -> str:
    """Say what a value of this type should have been."""
    for option in (kind, *get_args(kind)):
        if get_origin(option) is Literal:
            return "Choose one of " + ", ".join(get_args(option))
    words = [_IN_WORDS[option] for option in _plain_types(kind) if option in _IN_WORDS]
    # Only the words of msgspec tell a value of the wrong type from one that is out of range.
    if words and ", got " in str(error):
        return "Give " + " or ".join(words)
    return str(error).replace("`", "")


def _plain_types(kind: Any) -> list[Any]:
    """Return [int, NoneType] for `PositiveInt | None`, and [str] for `tuple[str, ...]`."""
    members = get_args(kind)[:1] if get_origin(kind) in (Annotated, tuple) else get_args(kind)
    is_container = get_origin(kind) in (list, dict)
    return [kind] if is_container or not members else [t for m in members for t in _plain_types(m)]


def changed(settings: SettingsT, **values: Any) -> SettingsT:
    """Copy settings with other values. Unlike msgspec's `replace`, this always checks them."""
    return type(settings)(**msgspec.structs.asdict(settings) | values)


def non_defaults(settings: Settings) -> dict[str, Any]:
    """Return the values that are not defaults, so that a new setting changes no stored key."""
    pairs = ((field, getattr(settings, field.name)) for field in _fields(type(settings)))
    return {field.name: value for field, value in pairs if value != field.default}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_words(values: dict[str, Any]) -> list[str]:
    """Write settings that are not defaults as the words of a command."""
    words = []
    for name, value in values.items():
        for item in value if isinstance(value, tuple | list) else [value]:
            words += [flag(name)] if item is True else [flag(name), str(item)]
    return words


def suggestion(wrong: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(wrong, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def read_yaml(path: Path) -> dict[Any, Any]:
    with explain_os_errors(path):
        return parse_yaml(path.read_bytes(), path)


def parse_yaml(data: bytes, path: Path) -> dict[Any, Any]:
    import yaml

    try:
        found = yaml.safe_load(data) or {}
    except RecursionError:
        raise CorpusmillError(f"{path} is nested too deeply to be read. Mend it.") from None
    except ValueError as error:
        raise CorpusmillError(
            f"{path} has a value that looks like a date or a number, and is none "
            f"({first_line(error)}). If it is a text, put it in quotes."
        ) from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or first_line(error)
        raise CorpusmillError(f"{place}: this is not valid YAML ({cause}). Mend it.") from None
    if not isinstance(found, dict):
        raise CorpusmillError(f"{path} must hold keys with their values, as in `name: value`.")
    return found
