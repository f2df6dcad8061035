"""Chat templates in Jinja's sandbox, set up as `transformers` sets it up."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from corpusmill._base.errors import CorpusmillError

# Noncharacters, which Unicode reserves for such inner use.
GENERATION_ON, GENERATION_OFF = "\ufdd0", "\ufdd1"
# A corpus must not depend on the day that it was made. Llama 3's template falls back on this one.
_TODAY = datetime(2024, 7, 26)


class _Generation(Extension):
    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        on, off = (
            jinja2.nodes.Output([jinja2.nodes.TemplateData(sign)]).set_lineno(line)
            for sign in (GENERATION_ON, GENERATION_OFF)
        )
        return [on, jinja2.nodes.Scope(body).set_lineno(line), off]


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """The answer goes by the object's class, and finding it takes most of a rendering."""
        if isinstance(obj, type):
            return super().is_safe_attribute(obj, attr, value)
        if (verdict := self._verdicts.get((type(obj), attr))) is None:
            verdict = self._verdicts[type(obj), attr] = super().is_safe_attribute(obj, attr, value)
        return verdict


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def compiled(source: str, names: dict[str, str]) -> Callable[..., str]:
    """`names` are those of the special tokens, such as eos_token."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime, **names}
    sandbox.globals |= {"tools": None, "documents": None, "add_generation_prompt": False}
    try:
        template = sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CorpusmillError(
            f"The chat template, line {error.lineno}: {error.message}. "
            "Mend it, or give another with --chat-template."
        ) from None
    template.globals = dict(template.globals)  # a ChainMap, which is slow to copy for every chat
    return template.render
