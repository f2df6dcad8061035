"""Compiling a chat template as `transformers` does. This imports Jinja, so import it late."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from corpusmill._base.errors import CorpusmillError

# These are noncharacters, which Unicode reserves for a program's internal use.
GENERATION_START, GENERATION_END = "\ufdd0", "\ufdd1"
# A corpus must not depend on the day when it was made. Llama 3's template defaults to this date.
_FIXED_DATE = datetime(2024, 7, 26)


def compile_template(source: str, token_names: dict[str, str]) -> Callable[..., str]:
    """Compile a template in Jinja's sandbox, set up as `transformers` sets it up."""
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": _FIXED_DATE.strftime}
    sandbox.globals |= token_names
    sandbox.globals |= {"tools": None, "documents": None, "add_generation_prompt": False}
    try:
        template = sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CorpusmillError(
            f"The chat template, line {error.lineno}: {error.message}. "
            "Mend it, or give another with --chat-template."
        ) from None
    template.globals = dict(template.globals)  # It was a ChainMap, which is slow to copy each time.
    return template.render


class _GenerationBlock(Extension):
    """Renders `{% generation %}` and `{% endgeneration %}`, which mark an answer, as sentinels."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, end = (
            jinja2.nodes.Output([jinja2.nodes.TemplateData(tag)]).set_lineno(line)
            for tag in (GENERATION_START, GENERATION_END)
        )
        return [start, jinja2.nodes.Scope(body).set_lineno(line), end]


class _Sandbox(ImmutableSandboxedEnvironment):
    """Remembers which attributes of a class are safe, since checking takes most of a rendering."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._is_safe: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, type):  # For a class itself, the answer does not follow from its type.
            return super().is_safe_attribute(obj, attr, value)
        is_safe = self._is_safe.get((type(obj), attr))
        if is_safe is None:
            is_safe = self._is_safe[type(obj), attr] = super().is_safe_attribute(obj, attr, value)
        return is_safe


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """This replaces Jinja's `tojson`, which escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
