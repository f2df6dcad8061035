"""Hooks are users' functions that shape a record. This loads them, and reads what they return."""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import msgspec
import xxhash

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.files import read_bytes
from corpusmill._read.records import BadRecordError, LeftOutError
from corpusmill._shape.cleaning import Clean
from corpusmill._shape.context import Markers
from corpusmill._shape.examples import Examples
from corpusmill._shape.images import Images
from corpusmill._tokenize.spans import Document, MarkedDocument, Note, Span, SpanStyle

HOOK_FAILED = "hook-failed"


class _HookSource(NamedTuple):
    path: Path
    module: str
    function: str


def _find_source(hook: str) -> _HookSource:
    """Resolve "module:function" or "file.py:function". A module in the working folder wins."""
    location, _, function = hook.rpartition(":")
    if not location or not function.isidentifier():
        raise CorpusmillError(
            f"{hook} names no function. Write module:function or file.py:function."
        )
    if location.endswith(".py"):
        path, module = Path(location).expanduser(), Path(location).stem
    else:
        path, module = Path(*location.split(".")).with_suffix(".py"), location
        with suppress(ImportError, ValueError):
            spec = None if path.is_file() else importlib.util.find_spec(module)
            if spec and spec.origin:
                path = Path(spec.origin)
    if not path.is_file():
        raise CorpusmillError(f"The hook's source {location} was not found from {os.getcwd()}.")
    return _HookSource(path.absolute(), module, function)


def hook_digest(hook: str) -> str:
    """Identify a hook by its name and its file's content, so that an edit makes chunks stale."""
    source = _find_source(hook)
    return f"{source.function}:{xxhash.xxh3_128_hexdigest(read_bytes(source.path))}"


@contextmanager
def _running_user_code(path: Path) -> Iterator[None]:
    """Let a hook import the files next to it, and keep what it prints out of --json's output."""
    folder = str(path.parent)
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.path.remove(folder)


def load_object(hook: str) -> Any:
    """Run the file that "module:name" or "file.py:name" refers to, and return what it names."""
    source = _find_source(hook)
    # An import would not do: a module imported earlier, or its cached bytecode, may be stale.
    module = ModuleType(f"{source.module}_as_hook")
    module.__file__ = str(source.path)
    module.__package__ = source.module.rpartition(".")[0]
    sys.modules[module.__name__] = module
    try:
        with _running_user_code(source.path):
            exec(compile(read_bytes(source.path), source.path, "exec"), module.__dict__)
        return getattr(module, source.function)
    except (Exception, SystemExit) as error:
        raise CorpusmillError(
            f"The hook {hook} does not load ({type(error).__name__}: {first_line(error)}). "
            f"Mend {source.path}."
        ) from error


def load_hook(hook: str, arguments: dict[str, Any]) -> Callable[[Any], Any]:
    """Return the hook as a function of a record alone, whose errors become `BadRecordError`."""
    function = load_object(hook)
    path = _find_source(hook).path

    def call(record: Any) -> Any:
        try:
            with _running_user_code(path):
                result = function(record, **arguments)
                return list(result) if isinstance(result, Iterator) else result
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise BadRecordError(HOOK_FAILED, f"the hook raised {cause}. Mend the hook") from None

    return call


class _HookSpan(msgspec.Struct, forbid_unknown_fields=True):
    """A span as a hook writes it. If it has several, the image comes first and the text last."""

    text: str = ""
    marker: str = ""
    image: str = ""
    train: bool = True
    name: str = ""


def _bad_result(what: str, advice: str) -> BadRecordError:
    return BadRecordError(HOOK_FAILED, f"the hook gave {what}. {advice}")


def _parse_span(item: Any) -> _HookSpan:
    if isinstance(item, str):
        return _HookSpan(item)
    if isinstance(item, tuple | list) and len(item) == 2:
        item = {"text": item[0], "train": item[1]}
    try:
        return msgspec.convert(item, _HookSpan, strict=False)
    except msgspec.ValidationError as error:
        raise _bad_result(
            f"the span {item!r:.80} ({error})".replace("`", ""),
            "A span is a string, a pair (text, train), or a dict with text, marker or image, and "
            "optionally train and name",
        ) from None


class HookResults:
    """Makes a document of a hook's result: None, a text, spans, or an example such as a chat."""

    def __init__(
        self, markers: Markers, images: Images | None, examples: Examples, clean: Clean
    ) -> None:
        self._markers, self._images, self._examples, self._clean = markers, images, examples, clean

    def document(self, result: Any) -> Document:
        if result is None:
            raise LeftOutError("left-out-by-hook", "the hook returned None")
        if isinstance(result, str):
            return self._clean(result)
        if isinstance(result, dict):
            is_span = result.keys() <= set(_HookSpan.__struct_fields__)
            return self._from_spans([result]) if is_span else self._examples.document(result)
        if isinstance(result, list | tuple):
            return self._from_spans(result)
        raise _bad_result(type(result).__name__, "Return a string, a list of spans, a dict or None")

    def _from_spans(self, items: list[Any] | tuple[Any, ...]) -> MarkedDocument:
        spans: list[Span] = []
        paths = []
        for span in map(_parse_span, items):
            if span.image:
                if self._images is None:
                    raise _bad_result("an image", "Name the folder of the images with --image-dir")
                self._images.check([span.image])
                paths.append(span.image)
                spans.append(self._images.span)
            if span.marker:
                if span.marker not in self._markers.ids:
                    raise _bad_result(f"the marker {span.marker}", "Add it with --add-token")
                style = SpanStyle.of(span.name, span.train, flags=0)
                spans.append((self._markers.ids[span.marker], style))
            spans.append((self._clean(span.text), SpanStyle.of(span.name, span.train)))
        return MarkedDocument(
            self._markers.strip_spaces(spans), note=Note(images=paths) if paths else None
        )
