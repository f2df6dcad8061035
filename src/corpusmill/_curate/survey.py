"""What the plain report tells of a corpus beside the rules: boilerplate, contacts and leaks."""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from corpusmill._curate.attributes import Attributes
from corpusmill._curate.clusters import Clusters
from corpusmill._curate.copies import CopyFinder
from corpusmill._curate.samples import draw_documents
from corpusmill._rows.subset import Share, usual_validation_fraction

_SAMPLE_DOCUMENTS, _SAMPLE_TOKENS = 5000, 1 << 22
_END_TOKENS = 1 << 13  # Of a long document, so many are read at each end.
_LISTED_LINES, _SHORTEST_LINE, _LONGEST_LINE = 10, 8, 200
_DOCUMENTS_PER_READ = 1 << 16
# WordPiece puts spaces around every mark.
_AFTER_AT = r"@(?<=\w{0}@){0}[\w-]+(?:{0}\.{0}[\w-]+)*{0}\.{0}[^\W\d]{{2,}}"
_DIGITS = re.compile(r"[+(\d][\d ().-]{7,24}\d")
_PHONE = re.compile(
    r"\+ ?\d[\d ().-]{7,}"  # It has a country's code,
    r"|\(? ?0 ?\(? ?[1-9]\d{1,3}[ )-]+(\d{2,4}[ .-]*){2,4}"  # or a leading zero,
    r"|0[1-9]\d{8,9}"
    r"|(1[ .-]+)?\(? ?[2-9]\d\d[ ).-]+\d{3}[ .-]+(\d{4}|\d\d \d\d)"  # or groups of 3, 3 and 4.
)


class Survey(NamedTuple):
    validation: dict[str, int]
    sampled: int  # The rest is known of so many documents.
    with_email: float
    with_phone: float
    repeated_lines: list[dict[str, Any]] | None  # It is None if the tokenizer drops line breaks.


def has_phone_number(text: str) -> bool:
    return any(
        9 <= sum(map(str.isdecimal, found)) <= 14 and _PHONE.fullmatch(found)
        for found in _DIGITS.findall(text)
    )


def survey(attributes: Attributes, clusters: Clusters) -> Survey:
    """Decode a sample, and count the documents that have each line, an address or a number."""
    corpus, table = attributes.corpus, attributes.table
    mean_length = min(corpus.tokens // len(corpus) + 1, 2 * _END_TOKENS)
    sample = draw_documents(corpus, min(_SAMPLE_DOCUMENTS, _SAMPLE_TOKENS // mean_length), "survey")
    email = re.compile(_AFTER_AT.format("" if table.keeps_spaces else " "))
    lines: Counter[str] = Counter()
    emails = phones = 0
    for number in sample.numbers.tolist():
        ids = corpus.document(number)
        ends = [ids] if len(ids) <= 2 * _END_TOKENS else [ids[:_END_TOKENS], ids[-_END_TOKENS:]]
        text = "\n".join(map(table.decode, ends))
        emails += bool(email.search(text))
        phones += has_phone_number(text)
        if attributes.keeps_lines:
            stripped = dict.fromkeys(map(str.strip, text.split("\n")))
            lines.update(x for x in stripped if _SHORTEST_LINE <= len(x) <= _LONGEST_LINE)
    repeated = [
        {"line": line, "share": count / len(sample)}
        for line, count in lines.most_common(20 * _LISTED_LINES)
        if count > 1 and any(map(str.isalpha, line))
    ]
    return Survey(
        validation=_validation_leak(attributes, clusters),
        sampled=len(sample),
        with_email=emails / len(sample),
        with_phone=phones / len(sample),
        repeated_lines=repeated[:_LISTED_LINES] if attributes.keeps_lines else None,
    )


def _validation_leak(attributes: Attributes, clusters: Clusters) -> dict[str, int]:
    """Count the documents that a run would hold out, and those with a near-copy in training."""
    corpus = attributes.corpus
    held_out = Share(0, usual_validation_fraction(len(corpus)))
    tables = corpus.tables(_DOCUMENTS_PER_READ)
    is_held_out = np.concatenate([held_out.holds(table.digests) for table in tables])
    finder = CopyFinder(attributes, clusters, (~is_held_out).astype(np.float32), by_slice=False)
    found = finder.among(np.ones(len(corpus), bool))
    leaks = sum(np.count_nonzero(is_held_out[copy] & ~is_held_out[kept]) for copy, kept in found)
    return {"documents": int(is_held_out.sum()), "with_near_copy": int(leaks)}
