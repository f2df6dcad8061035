"""The files of a run's input: which are tests, and whether the others are as they were.

The run notes each file's size, its times and a digest. Times alone prove nothing, since a drive
that is mounted again changes them all. Up to `CHECKED_BYTES` in all, the digests cover whole files.
Beyond that they cover even samples, and a file whose time alone has changed counts as edited.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import msgspec
import xxhash

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path, read_optional_json, retry, write_json
from corpusmill._base.settings import changed
from corpusmill._base.units import MB, first_few
from corpusmill._corpus import open_documents
from corpusmill._prepare.command import has_same_records
from corpusmill._prepare.request import CorpusSpec
from corpusmill._pretrain import stored_options
from corpusmill._pretrain.settings import PretrainOptions, SourceOptions, choices_of
from corpusmill._read.objects import PythonRecords
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Inputs, Source, find_sources, paths_of
from corpusmill._run.changes import free_folder
from corpusmill._run.folder import Run, RunState
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import Manifest

CHECKED_BYTES = 32 * MB
_CHECKED_FILES = 256  # Opening a file on a mounted drive is slow.
_BLOCK = 1 << 18


class InputFile(msgspec.Struct, omit_defaults=True):
    """A file as it was when the run began."""

    path: str
    size: int
    stamp: str
    checked: int = 0  # The digest is of so many of its bytes.
    digest: str = ""
    is_test: bool = False  # It lay among the input, and was left out.

    @property
    def is_checked_whole(self) -> bool:
        return bool(self.digest) and self.checked == self.size


class Edits(NamedTuple):
    """The paths of the files that differ."""

    changed: list[str]
    added: list[str]
    removed: list[str]
    touched: list[str]  # Their times have changed, and too little is known of their content.

    @property
    def are_certain(self) -> bool:
        return bool(self.changed or self.added or self.removed)

    def describe(self) -> str:
        verbs = ("changed", "been added", "been removed", "a new time")
        return ", and ".join(
            f"{first_few(list(map(display_path, paths)))} {'have' if paths[1:] else 'has'} {verb}"
            for paths, verb in zip(self, verbs, strict=True)
            if paths
        )


def _identity(source: Source) -> str:
    return os.path.realpath(source.local_path) if source.local_path else source.path


def test_files(*options: PretrainOptions | SourceOptions) -> set[str]:
    """Identify the files that are scored or excluded. One that is not there is in no input."""
    found: set[str] = set()
    for argument in {name for own in options for name in choices_of(own).exclude}:
        with suppress(CorpusmillError):
            # Listed as plain text, no file of a folder is passed over for its suffix.
            sources = find_sources([argument], ReadSettings(format="txt")).sources
            found.update(_identity(source) for source in sources if source.open)
    return found


def without_tests(
    inputs: Inputs, read: ReadSettings, tests: set[str], noted: Sequence[InputFile] = ()
) -> Inputs:
    """Spell out the files of each input that holds a test file, and leave that one out."""
    if isinstance(inputs, PythonRecords) or not (tests or any(file.is_test for file in noted)):
        return inputs
    earlier = _by_name(noted)
    now = _by_name(find_sources(inputs, read).sources)
    trained = {name for name, file in earlier.items() if not file.is_test}
    left_out = {
        _identity(source)
        for name, source in now.items()
        if name not in trained and (name in earlier or _identity(source) in tests)
    }
    paths: list[str] = []
    for argument in inputs:
        sources = find_sources([argument], read).sources
        kept = [source for source in sources if _identity(source) not in left_out]
        paths += [argument] if len(kept) == len(sources) else [s.local_path or s.path for s in kept]
    if not paths:
        raise CorpusmillError(
            f"All of {first_few(list(inputs))} is also a test file, so nothing is left to train "
            "on. Move some of the text into a file of its own, and give that as the test. Or leave "
            "out --text: some documents are always held out, and `corpusmill eval` scores those."
        )
    return paths


def note_files(run: Run, sources: list[Source], tests: set[str]) -> None:
    """Write down how the input is. Small files are checked whole, and the others share the rest."""
    files = [InputFile(s.path, s.size, s.stamp, is_test=_identity(s) in tests) for s in sources]
    local = [
        (file, source)
        for file, source in zip(files, sources, strict=True)
        if source.local_path and not file.is_test
    ]
    picked = sorted(local[:: len(local) // (_CHECKED_FILES + 1) + 1], key=lambda pair: pair[0].size)
    room = CHECKED_BYTES
    for number, (file, source) in enumerate(picked):
        file.checked = min(file.size, room // (len(picked) - number))
        file.digest = retry(partial(_digest, source, file.checked))
        room -= file.checked
    write_json(run.path / "inputs.json", files)


def noted_files(run: Run) -> list[InputFile]:
    return read_optional_json(run.path / "inputs.json", list[InputFile]) or []


def files_of(manifest: Manifest) -> list[InputFile]:
    """Stand in for the notes of a run that has none."""
    return [InputFile(input.path, input.size, input.stamp) for input in manifest.stamps()]


def _digest(source: Source, checked: int) -> str:
    assert source.local_path
    blocks, hashed = max(1, -(-checked // _BLOCK)), xxhash.xxh3_128()
    length = -(-checked // blocks)
    with open(source.local_path, "rb") as file:
        for number in range(blocks):
            file.seek(number * (source.size - length) // max(1, blocks - 1))
            hashed.update(file.read(length))
    return hashed.hexdigest()


class _HasPath(Protocol):
    path: str


_File = TypeVar("_File", bound=_HasPath)


def _by_name(files: Iterable[_File]) -> dict[tuple[str, int], _File]:
    """A folder may move, so a file goes by its name, and by its turn among those of that name."""
    turns: Counter[str] = Counter()
    named = {}
    for file in files:
        name = os.path.basename(file.path)
        turns[name] += 1
        named[name, turns[name]] = file
    return named


def _present(inputs: Sequence[str], read: ReadSettings) -> Iterator[Source]:
    seen = set()
    for argument in inputs:
        with suppress(CorpusmillError, OSError):  # The text is not needed, and may be gone.
            for source in find_sources([argument], read).sources:
                if (identity := _identity(source)) not in seen:
                    seen.add(identity)
                    yield source


def is_present(inputs: Inputs, read: ReadSettings) -> bool:
    return isinstance(inputs, PythonRecords) or any(_present(inputs, read))


def find_edits(
    inputs: Sequence[str],
    read: ReadSettings,
    noted: list[InputFile],
    tests: set[str],
    trusts_sizes: bool,
) -> Edits:
    """Compare the input with the notes. An input that is gone altogether has no edits."""
    earlier, now = _by_name(noted), _by_name(_present(inputs, read))
    added = [s.path for name, s in now.items() if name not in earlier and _identity(s) not in tests]
    trained = {name: file for name, file in earlier.items() if not file.is_test}
    pairs = [(file, now[name]) for name, file in trained.items() if name in now]
    removed = [file.path for name, file in trained.items() if name not in now and pairs]
    edits = Edits([], added, removed, [])
    is_same_mount = any(file.stamp and file.stamp == source.stamp for file, source in pairs)
    for file, source in pairs:
        if file.size != source.size:
            edits.changed.append(source.path)
        elif trusts_sizes or (file.stamp and file.stamp == source.stamp):
            continue
        elif file.digest and file.digest != retry(partial(_digest, source, file.checked)):
            edits.changed.append(source.path)
        elif not file.is_checked_whole and _is_touched(file, source, is_same_mount):
            edits.touched.append(source.path)
    return edits


def _is_touched(file: InputFile, source: Source, is_same_mount: bool) -> bool:
    """Of a local file's two times, only the first is that of its content."""
    if source.local_path:
        then, now = (stamp.partition(":")[0] for stamp in (file.stamp, source.stamp))
        return is_same_mount and bool(then) and then != now
    return bool(file.stamp and source.stamp) and file.stamp != source.stamp


def corpus_spec(
    run: Run,
    inputs: Inputs,
    tokenizer: str,
    call: PretrainOptions,
    source: PretrainOptions | SourceOptions,
) -> CorpusSpec:
    """`source` decides the corpus. The engine and the job's settings are always this call's."""
    return CorpusSpec(
        inputs=inputs,
        out=str(run.corpus),
        tokenizer=tokenizer,
        shape=source.shape,
        read=source.read,
        job=call.job,
        added_tokens=source.tokenize.add_token,
        parses_special_tokens=source.tokenize.special_tokens == "parse",
        engine=call.tokenize.engine,
    )


def trained_documents(run: Run, state: RunState) -> Documents | None:
    """Open what the run began on, unless a drive has lost that or an addition to it."""
    assert state.recipe
    with suppress(CorpusmillError):
        folder = CorpusFolder(
            run.selection if state.corpus and state.corpus.curation else run.corpus
        )
        for addition in state.additions:
            open_documents(folder, addition.fingerprint)
        return open_documents(folder, state.recipe.data.corpora[0].fingerprint)
    return None


def refuse_edited_input(
    run: Run, state: RunState, inputs: Inputs, options: PretrainOptions, console: Console
) -> None:
    assert state.source_options is not None
    original = stored_options.original_options(state.source_options, options)
    files = noted = noted_files(run)
    if not noted and (documents := trained_documents(run, state)):
        files = files_of(documents.manifest)
    edits = Edits([], [], [], [])
    if files and not isinstance(inputs, PythonRecords):
        tests = test_files(options, original)
        edits = find_edits(inputs, original.read, files, tests, options.job.trust_sizes)
    # Records in memory have no digest, and neither have the files of a run without notes.
    is_small = sum(file.size for file in files) <= CHECKED_BYTES
    has_no_digest = isinstance(inputs, PythonRecords) or not noted
    is_in_doubt = edits.touched or (state.has_ended and has_no_digest)
    if is_small and is_in_doubt and not edits.are_certain:
        is_other = _gives_other_corpus(run, inputs, options, original)
        if is_other is not None:
            names = edits.touched or paths_of(inputs)
            edits = Edits(names if is_other else [], [], [], [])
    if not any(edits):
        return
    what = f"{edits.describe()} since the run {run} began"
    if stored_options.is_first_revision(state.source_options) and not state.has_ended:
        console.warn(f"{what}. The run goes on with the text that it began with.")
        return
    doubt = "" if edits.are_certain else " If only the time is new, add --trust-sizes."
    raise CorpusmillError(
        f"{what}, and a run stays on its text.{doubt} Put the text back as it was to go on, or "
        f"give {display_path(run.corpus)} as the input. To train a new model on the text as it is "
        "now:",
        add_flags=["--out", free_folder(run.path)],
    )


def _gives_other_corpus(
    run: Run, inputs: Inputs, options: PretrainOptions, original: SourceOptions
) -> bool | None:
    """Read the input again. None means that something else could pass for an edit of it."""
    corpus = CorpusFolder(run.corpus)
    with suppress(CorpusmillError):
        manifest = corpus.read()
        is_read_otherwise = manifest.slices or not manifest.made_by or manifest.revised_formats()
        if original.shape.hook or is_read_otherwise:
            return None
        tests, files = test_files(options, original), files_of(manifest)
        inputs = without_tests(inputs, original.read, tests, files)
        tokenizer = str(corpus.local_tokenizer(manifest.tokenizer))
        spec = corpus_spec(run, inputs, tokenizer, options, original)
        job = changed(spec.job, chunk_size=manifest.reading["chunk_size"], on_error="skip")
        return not has_same_records(replace(spec, job=job))
    return None
