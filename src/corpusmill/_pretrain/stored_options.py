"""The inputs and options that a run began with, as `RunState.source_options` stores them."""

import os
from functools import partial
from typing import Any

import msgspec

from corpusmill._base.redaction import redacted_url
from corpusmill._base.settings import Settings, parse
from corpusmill._curate.settings import FILE_SETTINGS
from corpusmill._pretrain.settings import PretrainOptions, SourceOptions
from corpusmill._read.sources import Inputs, absolute, names_of, storable
from corpusmill._run.changes import changes, refuse_changes
from corpusmill._run.folder import Run
from corpusmill._store.manifest import REVISION
from corpusmill._store.migrations import first_reading

Sources = dict[str, Any]

# These name test files. They may be given, changed or left out in any call.
_TEST_SETTINGS = ("text", "pairs", "exclude")
_FILE_SETTINGS = {*FILE_SETTINGS, *_TEST_SETTINGS}


def stored_sources(inputs: Inputs, options: PretrainOptions) -> Sources:
    """Return the inputs, and those of the given options that decide the tokenizer and corpus."""
    sources: Sources = {"inputs": names_of(inputs), "revision": REVISION}
    for group in _groups(options):
        sources |= options.given_in(group)
    sources.pop("engine", None)
    for name in sources.keys() & _FILE_SETTINGS:
        paths = [storable(absolute(path)) for path in _listed(sources[name])]
        sources[name] = paths[0] if isinstance(sources[name], str) else paths
    return _as_stored(sources)


def is_first_revision(sources: Sources) -> bool:
    """Tell whether a run read and curated its text as the first releases did."""
    return not sources["revision"]


def original_options(sources: Sources, options: PretrainOptions) -> SourceOptions:
    """Parse what is stored. A file that this call names too is taken from where it is now."""
    values = {n: v for n, v in sources.items() if n not in ("inputs", "revision", "raw_formats")}
    given = options.given_in(options.curate) | options.given_in(options.scoring)
    for name in values.keys() & given.keys() & _FILE_SETTINGS:
        # Two files may have one name, and are then told apart by their order.
        here = _listed(given[name])
        paths = []
        for path in _listed(values[name]):
            same = next((other for other in here if _name_of(other) == _name_of(path)), None)
            paths.append(here.pop(here.index(same)) if same else path)
        values[name] = paths[0] if isinstance(values[name], str) else paths
    original = parse(SourceOptions, values)
    if not is_first_revision(sources):
        return original
    read = first_reading(original.read, sources.get("raw_formats", False))
    return msgspec.structs.replace(original, read=read)


def refuse_other_options(
    run: Run, sources: Sources, inputs: Inputs | None, options: PretrainOptions
) -> None:
    """Without `inputs`, only the options are compared."""
    # A default that the first call left out may be spelt out in this one.
    original: Sources = {}
    for group in _groups(original_options(sources, options)):
        original |= _as_stored(group)
    given = stored_sources([], options)
    for name in _TEST_SETTINGS:
        given.pop(name, None)

    def is_same(name: str, value: Any) -> bool:
        return _comparable(name, value) == _comparable(name, original[name])

    kept = {name: sources.get(name) for name in original}
    comparisons = {name: partial(is_same, name) for name in original}
    if inputs is not None and not _are_named_alike(inputs, sources.get("inputs")):
        kept["the input"], given["the input"] = sources.get("inputs"), names_of(inputs)
    refuse_changes(run, changes(kept, given, comparisons))


def late_exclusions(sources: Sources, options: PretrainOptions) -> list[str]:
    """List the files of --exclude that the run did not begin with, unless they are scored."""
    known = [path for name in _TEST_SETTINGS for path in _listed(sources.get(name, ()))]
    names = set(map(_name_of, [*known, *options.scoring.files]))
    return [redacted_url(path) for path in options.curate.exclude if _name_of(path) not in names]


def _are_named_alike(inputs: Inputs, stored: Any) -> bool:
    """The first releases kept a URL's query in its name, and of one with a slash only the end."""
    typed = inputs if isinstance(inputs, list) else []
    if stored == [os.path.basename(path.rstrip("/")) for path in typed]:
        return True
    return names_of(inputs) in (stored, [name.partition("?")[0] for name in stored or ()])


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _name_of(path: str) -> str:
    return names_of([path])[0]


def _comparable(name: str, value: Any) -> str:
    """A size is text on the command line and may be a number in Python, and a file may move."""
    return str(names_of(_listed(value)) if name in FILE_SETTINGS else value)


def _groups(options: PretrainOptions | SourceOptions) -> tuple[Settings, ...]:
    # The vocabulary comes after `curate`, so that its --language is the one that is stored.
    return (
        options.curate,
        options.vocabulary,
        options.tokenize,
        options.shape,
        options.read,
        options.scoring,
    )


def _as_stored(values: object) -> Sources:
    """Return values as they come back from JSON, where a tuple is a list."""
    return dict(msgspec.json.decode(msgspec.json.encode(values)))
