"""Finding the corpora that a run trains on, wherever they have been moved."""

from collections.abc import Iterator
from pathlib import Path

from corpusmill._base.errors import CorpusmillError
from corpusmill._run.folder import Run, RunState
from corpusmill._run.recipe import Task
from corpusmill._store import inventory
from corpusmill._store.folder import CorpusFolder


def has_rows(state: RunState) -> bool:
    """A run that is preparing has none yet, and one of `finetune` has no corpus."""
    return bool(state.recipe and state.corpus and not isinstance(state.recipe.objective, Task))


def find_corpora(run: Run, state: RunState, moved: tuple[str, ...]) -> list[CorpusFolder | None]:
    """Look where --corpus says, where each was, near there or the run, and in all known here."""

    def places(path: str, fingerprint: str) -> Iterator[CorpusFolder]:
        yield from map(CorpusFolder, moved)
        yield (was := run.corpus_folder(path, fingerprint))
        for near in (run.path, was.path):
            if isinstance(near, Path):
                versions = sorted(near.parent.glob(f"*/versions/{fingerprint}.json"))
                yield from (CorpusFolder(version.parent.parent) for version in versions)
        yield from inventory.known()

    def find(path: str, fingerprint: str) -> CorpusFolder | None:
        return next((f for f in places(path, fingerprint) if f.version(fingerprint).exists()), None)

    return [find(*version) for version in state.versions]


def refuse_unused(moved: tuple[str, ...], runs: list[Path]) -> None:
    """Say why a folder of --corpus is of no use to these runs."""
    states = filter(has_rows, (Run(path).read_state_or_new() for path in runs))
    wanted = [fingerprint for state in states for _, fingerprint in state.versions]
    for folder in map(CorpusFolder, moved):
        if any(folder.version(fingerprint).exists() for fingerprint in wanted):
            continue
        if not wanted:
            why = "is for a run that has begun to train on a corpus. Leave it out"
        elif not folder.versions():
            what = (
                "is not a corpus" if folder.is_remote or folder.path.exists() else "does not exist"
            )
            why = f"{what}. Name the folder to which the run's corpus has moved"
        else:
            why = (
                "has other documents or another tokenizer than the run trains on. Name the very "
                "corpus or selection that it was given, or prepare the same text in the same way"
            )
        raise CorpusmillError(f"--corpus {folder} {why}.")
