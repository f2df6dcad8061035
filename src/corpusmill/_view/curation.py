"""What the page shows of a corpus's curation. It reads what `curate` measured, and writes nothing.

The page holds its choices in the query: `rules`, `near_duplicates` (each 0 or 1), `language`, and
`limits`, as in "min-words=20,language-share=0.8,keep=30%". What is missing stays as it is in the
selection, and "none" is an empty choice.
"""

import math
import re
import shlex
import threading
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import as_words, changed, non_defaults, parse
from corpusmill._curate.attributes import StoredAttributes
from corpusmill._curate.choices import changes_since
from corpusmill._curate.filters import (
    NEAR_DUPLICATE,
    GivenRule,
    Objection,
    OtherLanguage,
    UsualRule,
)
from corpusmill._curate.judge import Judgement, Values, judge
from corpusmill._curate.preview import Preview
from corpusmill._curate.rules import RULES, parse_thresholds
from corpusmill._curate.settings import CurateOptions, CurateSettings
from corpusmill._store.documents import Documents
from corpusmill._store.selected import CurateCall, SelectedDocuments
from corpusmill._store.table import Bools
from corpusmill._view.figures import round_edges
from corpusmill._view.sequences import source_of
from corpusmill._view.server import Query

SHARE, KEEP = "language-share", "keep"  # These have a threshold, as the rules do.
_NEIGHBOURS, _EXCERPT_TOKENS = 4, 160
_COPIES_SHOWN, _COMPARED_TOKENS = 5, 4000

_CONTEXT_WORDS = 12
# Scripts without spaces are compared by the character.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+ ?|\s+|.")


class CurationView:
    def __init__(self, documents: Documents) -> None:
        self._corpus = Documents(documents.corpus_folder, documents.manifest)
        self._attributes = StoredAttributes(self._corpus)
        self._selection = documents if isinstance(documents, SelectedDocuments) else None
        request = self._selection and self._selection.selection.request
        self._request = request or CurateCall({}, {}, has_function=False)
        self._lock = threading.Lock()
        self._preview: Preview | None = None
        self._stamp = ""

    def _current(self, looks_again: bool = False) -> Preview:
        with self._lock:
            if not self._preview or (looks_again and self._attributes.stamp() != self._stamp):
                self._stamp = self._attributes.stamp()
                settings = parse(CurateOptions, self._request.options).curate
                self._preview = Preview(self._attributes, settings, self._request.keys)
            return self._preview

    def _settings(self, query: Query, preview: Preview) -> CurateSettings:
        """Without a selection, the page starts from the choices that a plain `curate` tries."""
        values = dict(self._request.options)
        if not self._selection:
            values = {"rules": True, "near_duplicates": True}
        values |= {
            name: query[name] == "1" for name in ("rules", "near_duplicates") if name in query
        }
        if "language" in query:
            values["language"] = None if query["language"] == "none" else query["language"]
        if "limits" in query:
            limits = dict(item.partition("=")[::2] for item in query["limits"].split(","))
            limits.pop("none", None)
            values["keep"] = limits.pop(KEEP, values.get("keep")) if "like" in values else None
            values["language_share"] = limits.pop(SHARE, None)
            values["threshold"] = [f"{name}={limit}" for name, limit in limits.items()]
        if not preview.measures.rules:
            values |= {"rules": False, "threshold": None, "rules_file": None}
        if not (preview.measures.languages and values.get("language")):
            values |= {"language": None, "language_share": None}
        if not (preview.clusters is not None and values.get("near_duplicates")):
            values |= {"near_duplicates": False, "similarity": None}
        return parse(CurateOptions, values).curate

    def curation(self, query: Query) -> dict[str, Any]:
        """Describe all that has been measured, with the choices that hold."""
        preview = self._current(looks_again=True)
        settings = self._settings(query, preview)
        rules = preview.measures.rules
        usual = (
            rules.limits_for(CurateSettings(rules=True), preview.language_counts) if rules else {}
        )
        attributes = []
        for name in self._names(preview, settings):
            own = {SHARE: [CurateSettings().language_share], KEEP: []}.get(
                name, usual.get(name, [])
            )
            attributes.append(_histogram(name, self._sample(preview, name, settings), own))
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
            "attributes": attributes,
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

    def _names(self, preview: Preview, settings: CurateSettings) -> list[str]:
        others = {KEEP: settings.like, SHARE: settings.language}
        return [*(name for name, is_on in others.items() if is_on), *preview.signals]

    def _sample(self, preview: Preview, name: str, settings: CurateSettings) -> Values:
        if name in preview.signals:
            return preview.signals[name]
        if name == KEEP:
            assert preview.scores is not None
            return preview.scores[preview.sampled]
        (language,) = (
            each for each in preview.filters(settings) if isinstance(each, OtherLanguage)
        )
        return preview.sampled_values(language)

    def kept(self, query: Query) -> dict[str, Any]:
        """Say what the choices keep, and show the documents beside the threshold of `attribute`."""
        preview = self._current()
        settings = self._settings(query, preview)
        judgement, names = judge(preview, settings), self._names(preview, settings)
        least_score = _least_score(preview, judgement)
        is_dropped = self._dropped(preview, settings, least_score)
        found: dict[str, Any] = {
            "documents": int(np.count_nonzero(judgement.is_kept)),
            "tokens": int(
                np.einsum("i,i", self._attributes.lengths, judgement.is_kept, dtype=np.int64)
            ),
            "least_score": least_score,
            "shares": {name: int(np.count_nonzero(x)) / len(x) for name, x in is_dropped.items()},
            "command": self._command(settings),
        }
        if (name := query.get("attribute", "")) in names:
            values = self._sample(preview, name, settings)
            # Those that are dropped lie below the threshold, or under a "max-" rule above it.
            badness = values if name.startswith("max-") else -values
            for side, is_there, distances in (
                ("dropped", is_dropped[name], badness),
                ("kept", ~is_dropped[name] & ~np.isnan(values), -badness),
            ):
                nearest = _least(distances, is_there, _NEIGHBOURS)
                numbers = zip(
                    preview.sampled[nearest].tolist(), values[nearest].tolist(), strict=True
                )
                found[side] = [self._excerpt(n, _EXCERPT_TOKENS) | {"value": v} for n, v in numbers]
        return found

    def _dropped(
        self, preview: Preview, settings: CurateSettings, least_score: float | None
    ) -> dict[str, Bools]:
        """Tell which sampled documents each threshold objects to, whatever the others say."""
        found = dict.fromkeys(self._names(preview, settings), np.zeros(len(preview.sampled), bool))
        if KEEP in found:
            found[KEEP] = self._sample(preview, KEEP, settings) < np.float32(least_score or 0)
        for each in preview.filters(settings):
            if isinstance(each, OtherLanguage):
                found[SHARE] = preview.sampled_objections(each)
            elif isinstance(each, GivenRule | UsualRule) and each.name in found:
                found[each.name] = preview.sampled_objections(each)
        return found

    def _command(self, settings: CurateSettings) -> str:
        reading = parse(CurateOptions, self._request.options).read
        corpus = self._corpus.folder.path
        out = self._selection.folder.path if self._selection else f"{corpus}-kept"
        if settings.rules_file:
            settings = changed(settings, rules=False)
        flags = as_words(non_defaults(settings) | non_defaults(reading))
        return shlex.join(["corpusmill", "curate", str(corpus), *flags, "--out", str(out)])

    def cluster(self, query: Query) -> dict[str, Any]:
        """Show a document and, from `copy` on, those that the choices drop as its copies.

        The documents are ranked by their numbers of copies.
        """
        preview = self._current()
        if preview.clusters is None:
            raise CorpusmillError(
                "Near-duplicates have not been looked for. Run `corpusmill curate`."
            )
        objections: list[Objection] = []
        settings = self._settings(Query(query, near_duplicates="1"), preview)
        is_kept = judge(preview, settings, record=objections.append).is_kept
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
        first, copies = self._excerpt(original, _COMPARED_TOKENS), []
        for number in others[start : start + _COPIES_SHOWN].tolist():
            copy = self._excerpt(number, _COMPARED_TOKENS)
            copies.append(copy | {"text": differences(first["text"], copy["text"])})
        return {
            "clusters": len(firsts),
            "cluster": rank,
            "size": len(others) + 1,
            "first": first | {"is_sound": bool(is_kept[original])},
            "copy": start,
            "copies": copies,
        }

    def _excerpt(self, number: int, most: int) -> dict[str, Any]:
        table = self._corpus.table(number, number + 1)
        (ids,) = self._corpus.gather(table.starts, table.lengths.clip(max=most))
        return {
            "source": source_of(self._corpus, number),
            "text": self._attributes.table.decode(ids),
            "tokens": int(table.lengths[0]),
            "shown": len(ids),
        }


def _least_score(preview: Preview, judgement: Judgement) -> float | None:
    """Return the score of the worst document that is kept."""
    is_kept, least = judgement
    if least is None and preview.scores is not None and is_kept.any():
        return float(preview.scores.min(where=is_kept, initial=np.inf))
    return least


def _least(values: Values, among: Bools, count: int) -> list[int]:
    """Return the indices of the least values among some."""
    indices = np.flatnonzero(among)
    if len(indices) > count:
        indices = indices[values[indices] <= np.partition(values[indices], count)[count]]
    return [int(index) for index in indices[np.argsort(values[indices], kind="stable")[:count]]]


def _histogram(name: str, values: Values, usual: list[float]) -> dict[str, Any]:
    """The bins at both ends also take what lies beyond them."""
    values = values[np.isfinite(values)]
    edges = round_edges(values, usual, is_geometric=name.endswith(("min-words", "max-words")))
    counts, _ = np.histogram(values.clip(edges[0], edges[-1]), np.array(edges, np.float32))
    wordings = {SHARE: "too little of it is in the language", KEEP: "it is least like the sample"}
    return {
        "name": name,
        "wording": wordings.get(name) or RULES[name].wording,
        "edges": edges,
        "counts": counts.tolist(),
        "usual": usual,
    }


def differences(kept: str, other: str) -> list[tuple[str, str]]:
    """Return `other` in stretches: "same", "added", "removed" and, for long same ones, "gap".

    "a b c" and "a x c" give: same "a ", removed "b ", added "x ", same "c".
    """
    old, new = _WORD.findall(kept), _WORD.findall(other)
    stretches = []
    for kind, *ends in SequenceMatcher(None, old, new).get_opcodes():
        removed, words = old[ends[0] : ends[1]], new[ends[2] : ends[3]]
        if kind != "equal":
            stretches += [("removed", "".join(removed)), ("added", "".join(words))]
        elif len(words) > 3 * _CONTEXT_WORDS:
            start, end = "".join(words[:_CONTEXT_WORDS]), "".join(words[-_CONTEXT_WORDS:])
            left_out = len("".join(words)) - len(start + end)
            stretches += [("same", start), ("gap", f"{left_out:,} equal characters"), ("same", end)]
        else:
            stretches.append(("same", "".join(words)))
    return [(kind, text) for kind, text in stretches if text]
