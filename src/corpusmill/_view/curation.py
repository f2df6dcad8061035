"""What the page shows of a corpus's curation. It reads what `curate` measured, and writes nothing.

The page holds its choices in the query: `rules`, `near_duplicates` (each 0 or 1), `language`, and
`limits`, as in "min-words=20,language-share=0.8,keep=30%". What is missing stays as it is in the
selection, and "none" is an empty choice.
"""

import itertools
import math
import shlex
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import Location
from corpusmill._base.ownership import state_files
from corpusmill._base.settings import as_words, changed, non_defaults, parse
from corpusmill._curate.attributes import StoredAttributes
from corpusmill._curate.choices import changes_since
from corpusmill._curate.filters import NEAR_DUPLICATE, UNLIKE, GivenRule, Objection
from corpusmill._curate.judge import judge
from corpusmill._curate.preview import Preview
from corpusmill._curate.rules import parse_thresholds, thresholds_in
from corpusmill._curate.settings import CurateOptions, CurateSettings
from corpusmill._store.documents import Documents
from corpusmill._store.selected import CurateCall, SelectedDocuments
from corpusmill._store.table import Bools
from corpusmill._view.differences import compare
from corpusmill._view.sequences import source_of
from corpusmill._view.server import Query
from corpusmill._view.thresholds import KEEP, SHARE, Thresholds

_EXCERPT_TOKENS, _PART_TOKENS = 160, 50_000
_COPIES_SHOWN = 5


class _Measured(NamedTuple):
    """All that the view holds. It is read again when `stamp` changes."""

    stamp: object
    options: dict[str, Any]  # These are the selection's, as far as they can be applied.
    problems: dict[str, str]  # This says why one cannot, under the name of its field.
    preview: Preview
    thresholds: Thresholds


class CurationView:
    def __init__(self, documents: Documents) -> None:
        self._corpus = Documents(documents.corpus_folder, documents.manifest)
        self._attributes = StoredAttributes(self._corpus)
        self._selection = documents if isinstance(documents, SelectedDocuments) else None
        request = self._selection and self._selection.selection.request
        self._request = request or CurateCall({}, {}, has_function=False)
        self._lock = threading.Lock()
        self._measured: _Measured | None = None

    def _current(self, looks_again: bool = False) -> _Measured:
        with self._lock:
            if not self._measured or looks_again:
                self._measured = self._look()
            return self._measured

    def _look(self) -> _Measured:
        """Without a selection, the page starts from the choices that a plain `curate` tries."""
        usual = {"rules": True, "near_duplicates": True}
        options: dict[str, Any] = dict(self._request.options) if self._selection else usual
        problems, in_file = {}, None
        try:
            if file := options.get("rules_file"):
                in_file = thresholds_in(file)
        except CorpusmillError:
            problems["rules"] = (
                f"The --rules-file {options.pop('rules_file')} is gone or cannot be read, so this "
                "page and its command leave it out. Put it back, then reload the page."
            )
        stamp = self._attributes.stamp(), repr(in_file)
        if self._measured and self._measured.stamp == stamp:
            return self._measured
        settings = parse(CurateOptions, options).curate
        preview = Preview(self._attributes, settings, self._request.keys)
        return _Measured(stamp, options, problems, preview, Thresholds(preview))

    def curation(self, query: Query) -> dict[str, Any]:
        """Describe all that has been measured, with the choices that hold."""
        measured = self._current(looks_again=True)
        preview, (settings, _) = measured.preview, _settings(query, measured)
        rules = preview.measures.rules
        if rules and (opened := query.get("attribute", "")) in preview.signals:
            preview.values(GivenRule(0, rules, opened))  # Its slider's first move need not wait.
        given = parse_thresholds(settings.threshold).items()
        limits = {name: "off" if math.isnan(limit) else f"{limit:.12g}" for name, limit in given}
        limits |= {SHARE: str(settings.language_share)} if settings.language else {}
        limits |= {KEEP: str(settings.keep)} if settings.like else {}
        return {
            "documents": len(self._corpus),
            "tokens": self._corpus.tokens,
            "sampled": len(preview.sampled),
            "attributes": [each.describe() for each in measured.thresholds.histograms(settings)],
            "languages": list(preview.language_counts.items()),
            "has_rules": bool(rules),
            "has_rules_file": bool(settings.rules_file),
            "clusters": preview.clusters,
            "choices": {
                "rules": bool(settings.rules or settings.rules_file),
                "near_duplicates": settings.near_duplicates,
                "language": ",".join(settings.language),
                "limits": limits,
            },
            "notes": self._notes(preview),
        }

    def _notes(self, preview: Preview) -> list[str]:
        notes, corpus = [], self._corpus
        has_clusters = preview.clusters is not None
        if not (preview.measures.rules and has_clusters):
            what = "Not everything" if preview.measures.languages or has_clusters else "Nothing"
            command = shlex.join(["corpusmill", "curate", str(corpus.folder.path)])
            notes.append(f"{what} has been measured yet. Run `{command}`, then reload this page.")
        if self._selection and not self._selection.selection.request:
            notes.append("This selection's choices are not stored. Run its `curate` again.")
        if changes := changes_since(self._request):
            notes.append(
                "An earlier release made this selection. This page shows what its command keeps "
                f"today: {changes}."
            )
        if self._request.has_function:
            notes.append(
                "A Python function also chose this selection. It is left out of this page."
            )
        if corpus.folder.read().fingerprint != corpus.fingerprint:
            notes.append(f"{corpus.folder} has a newer version, which the command would curate.")
        return notes

    def kept(self, query: Query) -> dict[str, Any]:
        """Say what the choices keep, and show the documents beside the threshold of `attribute`."""
        measured = self._current()
        preview, (settings, problems) = measured.preview, _settings(query, measured)
        unlike: list[Bools] = []

        def record(objection: Objection) -> None:
            if objection.reason == UNLIKE:
                unlike.append(objection.is_bad)

        is_kept, least_score = judge(preview, settings, record=record)
        is_unlike = np.concatenate(unlike)[preview.sampled] if unlike else is_kept[:0]
        cuts = measured.thresholds.cuts(settings, least_score, is_unlike)
        found: dict[str, Any] = {
            "documents": int(np.count_nonzero(is_kept)),
            "tokens": int(np.einsum("i,i", self._attributes.lengths, is_kept, dtype=np.int64)),
            "least_score": least_score,
            "shares": {name: sum(cut.bars) / len(preview.sampled) for name, cut in cuts.items()},
            "cuts": {name: {"limits": cut.limits, "bars": cut.bars} for name, cut in cuts.items()},
            "problems": measured.problems | problems,
            "command": self._command(settings),
        }
        if chosen := cuts.get(query.get("attribute", "")):
            for side, some in measured.thresholds.neighbours(chosen).items():
                found[side] = [each | self._excerpt(each["document"], is_kept) for each in some]
        return found

    def _command(self, settings: CurateSettings) -> str:
        reading = parse(CurateOptions, self._request.options).read
        corpus = self._corpus.folder.path
        out = _new_folder((self._selection or self._corpus).folder.path, corpus.name)
        if settings.rules_file:
            settings = changed(settings, rules=False)
        flags = as_words(non_defaults(settings) | non_defaults(reading))
        return shlex.join(["corpusmill", "curate", str(corpus), *flags, "--out", str(out)])

    def cluster(self, query: Query) -> dict[str, Any]:
        """Show a document and, from `copy` on, those that --near-duplicates drops as its copies.

        The documents are ranked by their numbers of copies.
        """
        measured = self._current()
        preview, (settings, _) = measured.preview, _settings(query, measured)
        if preview.clusters is None:
            raise CorpusmillError(
                "Near-duplicates have not been looked for. Run `corpusmill curate`."
            )
        objections: list[Objection] = []
        with_copies, _ = _settings(Query(query, near_duplicates="1"), measured)
        is_kept = judge(preview, with_copies, record=objections.append).is_kept
        if not settings.near_duplicates:
            is_kept = judge(preview, settings).is_kept
        found = [x for x in objections if x.reason == NEAR_DUPLICATE and len(x.is_bad)]
        if not found:
            return {"clusters": 0}
        originals = np.concatenate([each.details for each in found])
        firsts, counts = np.unique(originals, return_counts=True)
        # A moved threshold may leave fewer clusters than the page has asked for.
        rank = min(query.number("cluster", len(self._corpus), first=1), len(firsts))
        original = int(firsts[np.argsort(-counts, kind="stable")[rank - 1]])
        others = np.sort(np.concatenate([each.documents for each in found])[originals == original])
        start = query.number("copy", len(self._corpus))
        start = start if start < len(others) else 0
        ids, decode, copies = self._corpus.document(original), self._attributes.table.decode, []
        for number in others[start : start + _COPIES_SHOWN].tolist():
            stretches = compare(ids, self._corpus.document(number), decode)
            copies.append(self._excerpt(number, is_kept) | {"differences": stretches})
        return {
            "clusters": len(firsts),
            "cluster": rank,
            "size": len(others) + 1,
            "first": self._excerpt(original, is_kept),
            "copy": start,
            "copies": copies,
        }

    def document(self, query: Query) -> dict[str, Any]:
        """Return a document's text. Of a very long one, the page asks for ever more `parts`."""
        parts = query.number("parts", self._corpus.tokens, first=1)
        return self._start_of(query.number("document", len(self._corpus)), parts * _PART_TOKENS)

    def _excerpt(self, number: int, is_kept: Bools) -> dict[str, Any]:
        return self._start_of(number, _EXCERPT_TOKENS) | {
            "document": number,
            "source": source_of(self._corpus, number),
            "is_kept": bool(is_kept[number]),
        }

    def _start_of(self, number: int, most: int) -> dict[str, Any]:
        table = self._corpus.table(number, number + 1)
        (ids,) = self._corpus.gather(table.starts, table.lengths.clip(max=most))
        text = self._attributes.table.decode(ids)
        return {"text": text, "tokens": int(table.lengths[0]), "shown": len(ids)}


def _settings(query: Query, measured: _Measured) -> tuple[CurateSettings, dict[str, str]]:
    """Return the page's choices as settings, and why any of its limits is left out of them."""
    values, problems, preview = dict(measured.options), {}, measured.preview
    values |= {name: query[name] == "1" for name in ("rules", "near_duplicates") if name in query}
    if "language" in query:
        values["language"] = None if query["language"] == "none" else query["language"]
    if "limits" in query:
        limits = dict(item.partition("=")[::2] for item in query["limits"].split(","))
        limits.pop("none", None)
        for name in list(limits):
            try:
                alone = parse(CurateOptions, _options({name: limits[name]})).curate
                parse_thresholds(alone.threshold)
            except CorpusmillError as error:
                problems[name] = f"{error} The page leaves it out."
                del limits[name]
        keep = limits.get(KEEP, values.get("keep")) if "like" in values else None
        values |= _options(limits) | {"keep": keep}
    if not preview.measures.rules:
        values |= {"rules": False, "threshold": None, "rules_file": None}
    if not (preview.measures.languages and values.get("language")):
        values |= {"language": None, "language_share": None}
    if not (preview.clusters is not None and values.get("near_duplicates")):
        values |= {"near_duplicates": False, "similarity": None}
    return parse(CurateOptions, values).curate, problems


def _options(limits: dict[str, str]) -> dict[str, Any]:
    """Write the page's limits as the options of `curate`."""
    rules = [f"{name}={limit}" for name, limit in limits.items() if name not in (KEEP, SHARE)]
    return {"keep": limits.get(KEEP), "language_share": limits.get(SHARE), "threshold": rules}


def _new_folder(beside: Location, name: str) -> Location:
    """Name a selection that replaces none, and lies outside any run."""
    parent = beside.parent
    if isinstance(parent, Path) and state_files(parent):
        parent, name = parent.parent, parent.name
    elif str(parent).endswith(":/"):  # Beside a whole bucket there are only other buckets.
        parent = Path.cwd()
    names = (f"{name}-kept-{number}".removesuffix("-1") for number in itertools.count(1))
    return next(parent / each for each in names if not _is_taken(parent / each))


def _is_taken(folder: Location) -> bool:
    with suppress(PermissionError):  # What cannot be looked at cannot be replaced either.
        return folder.exists()
    return False
