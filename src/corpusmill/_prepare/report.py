"""The report of a finished `prepare`: as data, as sentences, and as a list of skipped records."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from corpusmill._base.files import atomic_write, display_path
from corpusmill._base.units import first_few, format_duration, format_size, plural
from corpusmill._prepare.assembly import first_bad_record
from corpusmill._prepare.worker import SURROGATES
from corpusmill._read.fields import match
from corpusmill._shape.conversations import NOT_IN_TEMPLATE, UNKNOWN_ROLE
from corpusmill._shape.examples import SAME_ANSWERS, UNUSED_CONTEXT, UNUSED_SYSTEM
from corpusmill._store.chunk import read_omitted
from corpusmill._store.container import Container
from corpusmill._store.documents import skips_in
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import Manifest, describe_sample
from corpusmill._tokenize.encoder import SPECIAL_TEXT

_MANY_UNKNOWN = 0.01
_OMISSIONS_GIVEN = 100  # `--json` gives so many, and omitted.jsonl all.
_NOTICES = {
    SPECIAL_TEXT: "a special token's name, kept as ordinary text. "
    "With --special-tokens parse it becomes that token",
    SURROGATES: "half of a surrogate pair, replaced by U+FFFD",
    NOT_IN_TEMPLATE: "a message, reasoning, tools or a tool call that the chat template leaves "
    "out. Another --chat-template may keep them",
    UNKNOWN_ROLE: "a role that is not a usual one, and is not trained on. See --train-on",
    UNUSED_SYSTEM: "a system field, which is used only with --chat",
    UNUSED_CONTEXT: "a context field, which is left out. Join it to the prompt, as with "
    '--template "{context}\\n\\n{prompt}{completion}" --train-on completion',
    SAME_ANSWERS: "the same answer chosen and rejected",
}


def describe(
    folder: CorpusFolder, manifest: Manifest, passed_over: list[tuple[str, str]]
) -> dict[str, Any]:
    """Return what `--json` prints of the corpus itself."""
    inputs = list(manifest.stamps())
    files = defaultdict(list)
    for input in inputs:
        for note in input.notes:
            files[note].append(display_path(input.path))
    members = [(f"{i.path}/{member}", why) for i in inputs for member, why in i.passed_over]
    chunks = list(manifest.chunks())
    return {
        "corpus": str(folder.path),
        "fingerprint": manifest.fingerprint,
        "documents": manifest.documents,
        "tokens": manifest.tokens,
        "trained_tokens": manifest.tokens - manifest.counted("holds").get("untrained_tokens", 0),
        "text_bytes": manifest.text_bytes,
        "stored_bytes": sum({chunk.name: chunk.size for chunk in chunks}.values()),
        "files": len(inputs),
        "chunks": len(chunks),
        "engine": "+".join(sorted({chunk.info.engine for chunk in chunks})),
        "skipped": manifest.counted("skipped"),
        "omitted": _omitted(manifest),
        "noticed": manifest.counted("noticed"),
        "passed_over": {display_path(path): why for path, why in passed_over + members},
        "notes": [f"{first_few(names)}: {note}" for note, names in files.items()],
    }


def _omitted(manifest: Manifest) -> dict[str, int]:
    counts = Counter(manifest.counted("omitted"))
    for stamp in manifest.stamps():
        for omission in stamp.omitted:
            counts[omission.reason] += omission.count
    return dict(sorted(counts.items()))


def _omissions(folder: CorpusFolder, manifest: Manifest) -> Iterator[dict[str, Any]]:
    """Yield the lines of omitted.jsonl. The second key of each is the unit of its place."""
    for number, group in enumerate(manifest.file_groups):
        # Every slice's pass has met what the readers leave out.
        for stamp in group.inputs if number >= max(manifest.slice_starts, default=0) else ():
            for x in stamp.omitted:
                place = {"file": f"{stamp.path}/{x.member}".removesuffix("/"), x.unit: x.number}
                yield place | {"reason": x.reason, "count": x.count, "detail": x.detail}
        for entry in group.entries:
            if entry.chunk.info.omitted:
                parts = read_omitted(Container(folder.chunk(entry.chunk.name)))
                for part, (file, unit, number) in group.origins(entry.segments, parts):
                    place = {"file": file, unit: number}
                    yield place | {
                        "reason": part.reason,
                        "count": part.count,
                        "detail": part.detail,
                    }


def remarks(name: str, report: dict[str, Any]) -> Iterator[str]:
    """Say how an input was read, for a command that prepares it on the way to something else."""
    yield from (f"{note}." for note in report["notes"])
    if report["passed_over"]:
        yield f"{name}: {first_few(list(report['passed_over']))} not read."


def first_omissions(folder: CorpusFolder, manifest: Manifest) -> list[dict[str, Any]]:
    return list(islice(_omissions(folder, manifest), _OMISSIONS_GIVEN))


def _omission_lines(report: dict[str, Any], folder: CorpusFolder) -> Iterator[str]:
    """Give the counts, and the first place of each reason."""
    counts = ", ".join(f"{count:,} {reason}" for reason, count in report["omitted"].items())
    yield f"  Parts left out: {counts}. {display_path(folder.omitted)} lists them."
    for reason in report["omitted"]:
        for first in islice((x for x in report["omissions"] if x["reason"] == reason), 1):
            unit, number = list(first.items())[1]
            yield f"    {display_path(first['file'])}, {unit} {number}: {first['detail']}."


def first_bad(manifest: Manifest) -> str | None:
    found = (first_bad_record(s, entry) for s in manifest.file_groups for entry in s.entries)
    return next(filter(None, found), None)


def likely_mistake(manifest: Manifest) -> str | None:
    """Word a warning if the finished corpus suggests that an option was wrong."""
    names = sorted({name for chunk in manifest.chunks() for name in chunk.info.names})
    there = f"The fields or roles are {first_few(names, 10)}; --train-on chooses among them."
    for name in manifest.shaping.get("train_on", ()):
        if match(names, name) is None:
            return f"no document has text under --train-on {name}. {there}"
    for name, with_value in manifest.counted("fields").items():
        if not with_value:
            return f"no record has a value in the field {name}. Check --keep-field."
    holds = manifest.counted("holds")
    if manifest.image_dir and not holds.get("images"):
        return "no document has an image. Check --image-key and --image-dir."
    if count := holds.get("without_target"):
        documents = plural(manifest.documents, "document")
        return f"{count:,} of {documents} have nothing to train on, and will be in no row. {there}"
    return None


def unknown_tokens(share: float, manifest: Manifest) -> str | None:
    """Word a warning if the tokenizer cannot write the text."""
    if share <= _MANY_UNKNOWN:
        return None
    info = manifest.tokenizer
    return (
        f"the tokenizer {info.name} cannot write this text: {share:.1%} of the "
        f"{'words' if info.kind == 'WordPiece' else 'tokens'} became the unknown token, and their "
        "text is lost. Use a tokenizer for this language, or train one with `corpusmill tokenizer`."
    )


def reason_lines(reasons: list[str]) -> list[str]:
    return [f"  Why: {reason}." for reason in reasons]


def sentences(report: dict[str, Any], folder: CorpusFolder, manifest: Manifest) -> list[str]:
    size = f"{plural(report['documents'], 'document')}, {plural(report['tokens'], 'token')}"
    if report["up_to_date"]:
        lines = [f"{folder} is up to date: {size}. Nothing was tokenized."]
    else:
        lines = [f"Prepared {folder}: {size}, {format_size(report['stored_bytes'])} on disk."]
        if count := report["documents_tokenized"]:
            took = format_duration(report["seconds"])
            lines.append(f"  Tokenized {plural(count, 'document')} in {took} ({report['engine']}).")
    if manifest.share < 1:
        lines.append(f"  This is {describe_sample(manifest.share, manifest.unsampled)}.")
    lines += reason_lines(report["reasons"])
    if (holds := manifest.counted("holds")).get("examples"):
        kinds = {"chats": "chat", "pairs": "preference pair", "images": "image"}
        found = ", ".join(
            plural(holds[kind], noun) for kind, noun in kinds.items() if kind in holds
        )
        share = report["trained_tokens"] / report["tokens"]
        lines.append(
            f"  {found + '. ' if found else ''}The loss falls on {share:.1%} of the tokens. "
            f"`corpusmill show {shlex.quote(str(folder))}` shows which."
        )
    lines += [f"  {note}." for note in report["notes"][:10]]
    if report["skipped"]:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in report["skipped"].items())
        lines.append(f"  Skipped records: {counts}. {display_path(folder.skipped)} lists them.")
    if bad := first_bad(manifest):
        lines.append(f"  The first bad one: {bad}.")
    if report["omitted"]:
        lines += _omission_lines(report, folder)
    for notice, count in report["noticed"].items():
        lines.append(f"  In {plural(count, 'document')}: {_NOTICES[notice]}.")
    return lines


def files_read(manifest: Manifest) -> int:
    """Count the files that gave records, with each member of an archive as one."""
    groups = manifest.file_groups
    return len({g.file_of(s) for g in groups for entry in g.entries for s in entry.segments})


def write_skipped(folder: CorpusFolder, manifest: Manifest) -> None:
    """List every skipped record with its file, line and reason in skipped.jsonl."""
    if not manifest.counted("skipped"):
        folder.skipped.unlink(missing_ok=True)
        return
    with atomic_write(folder.skipped) as pending:
        for skip, (file, unit, number) in skips_in(folder, manifest):
            line = {"file": file, unit: number, "reason": skip.reason}
            line |= {"detail": skip.detail} if skip.detail else {}
            pending.file.write(msgspec.json.encode(line) + b"\n")


def write_omitted(folder: CorpusFolder, manifest: Manifest) -> None:
    if not _omitted(manifest):
        folder.omitted.unlink(missing_ok=True)
        return
    with atomic_write(folder.omitted) as pending:
        for line in _omissions(folder, manifest):
            pending.file.write(msgspec.json.encode(line) + b"\n")
