"""The special tokens that an objective puts around documents and their pieces.

A layout: all that decides which tokens lie in which row.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import suggestion
from corpusmill._base.units import first_few
from corpusmill._read import fields
from corpusmill._rows.fim import MARKERS, Fim
from corpusmill._rows.packing import PACKERS, Packer
from corpusmill._rows.selection import Selection, Share
from corpusmill._rows.settings import ExampleSettings, ObjectiveName, RowSettings, TooLong
from corpusmill._rows.truncation import PromptTruncator, Truncator
from corpusmill._store.documents import Documents
from corpusmill._store.table import DocumentTable
from corpusmill._tokenize.spans import name_hash
from corpusmill._tokenize.tokenizer import TokenizerInfo


class Framing(NamedTuple):
    head: list[int]
    tail: list[int]
    each_piece: bool  # else once around the whole document

    @classmethod
    def of(cls, tokenizer: TokenizerInfo, objective: ObjectiveName) -> "Framing":
        if objective == "mlm":
            if "mask" not in tokenizer.roles:
                raise CorpusmillError(
                    f"The tokenizer {tokenizer.name} has no mask token, as a masked model needs. "
                    "Prepare the corpus with one such as google-bert/bert-base-cased, "
                    'or with --add-token "[MASK]".'
                )
            return cls(tokenizer.prefix, tokenizer.suffix, each_piece=True)
        if tokenizer.eos is None:
            raise tokenizer.lacks_eos()
        return cls(tokenizer.prefix, [tokenizer.eos], each_piece=False)

    def found_in(self, table: DocumentTable) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which documents have the head and the tail already, so that none is doubled."""
        has_head = table.first_ids == (self.head[0] if len(self.head) == 1 else -1)
        has_tail = table.last_ids == (self.tail[0] if len(self.tail) == 1 else -1)
        return has_head, has_tail & (table.lengths > has_head)


@dataclass(frozen=True)
class Layout:
    """Every field must count in `plan_key`, or a stored plan of other rows would be used."""

    seq_len: int
    framing: Framing
    packer: type[Packer]
    gap: int = 0
    selection: Selection = field(default_factory=Selection)
    too_long: TooLong = "split"
    cutter: Truncator | None = None
    fim: Fim | None = None
    fim_seed: int = 0
    shortest_piece: int = 0  # with its frame
    shortest_row: int = 0
    needs_target: bool = False
    image_margin: int = 0  # tokens that stay in a row behind an image
    most_images: int = 0  # in a row; 0 is any number

    def __post_init__(self) -> None:
        frame = len(self.framing.head) + len(self.framing.tail)
        overhead = frame + MARKERS if self.fim else frame * self.framing.each_piece
        if self.seq_len <= overhead:
            raise CorpusmillError(
                f"A row of {self.seq_len} tokens has no room for text beside its "
                f"{overhead} special tokens. Raise seq_len."
            )


def usual_objective(documents: Documents) -> ObjectiveName:
    roles = documents.tokenizer.roles
    is_bert = "mask" in roles and "eos" not in roles and not documents.holds["examples"]
    return "mlm" if is_bert else "causal"


def with_usual_choices(documents: Documents, given: RowSettings) -> RowSettings:
    """Fill in the objective and the packing that suit the corpus, where none is given."""
    packing = "best-fit" if documents.holds["examples"] else "concat"
    return replace(
        given,
        objective=given.objective or usual_objective(documents),
        packing="none" if documents.holds["pairs"] else given.packing or packing,
    )


def layout_of(
    documents: Documents, rows: RowSettings, examples: ExampleSettings, needs_target: bool
) -> Layout:
    assert rows.objective
    assert rows.packing
    packing, too_long, holds = rows.packing, examples.too_long, documents.holds
    if holds["pairs"]:
        _check_pairs(documents, rows.objective, too_long)
    if rows.objective == "fim" and holds["examples"]:
        raise CorpusmillError(
            f"{documents.folder} has text that is not trained on, which fill-in-the-middle would "
            "move behind its targets. Use the objective causal."
        )
    if examples.cut_field and too_long == "auto":
        too_long = "cut"
    if too_long == "cut" and (packing == "concat" or rows.objective == "fim"):
        raise CorpusmillError(
            "Under the packing concat or the objective fim a document goes on in the next row, so "
            "nothing is cut. Use the packing best-fit or none, or do not ask for cutting."
        )
    if too_long == "auto" and (packing == "concat" or not holds["examples"]):
        too_long = "split"
    framing, fim = Framing.of(documents.tokenizer, rows.objective), None
    if rows.objective == "fim":
        fim = Fim.of(documents.load_tokenizer(), examples)
    cutter = None
    if too_long in ("auto", "cut"):
        cutter = PromptTruncator(examples.cut_side, _hashes(documents, examples.cut_field))
    return Layout(
        seq_len=rows.seq_len,
        framing=framing,
        packer=PACKERS[packing],
        gap=rows.gap,
        selection=selection_of(rows, examples),
        too_long=too_long,
        cutter=cutter,
        fim=fim,
        fim_seed=rows.seed if fim else 0,
        needs_target=needs_target or bool(holds["examples"]),
    )


def selection_of(rows: RowSettings, examples: ExampleSettings) -> Selection:
    held_out = rows.validation_fraction
    shares = {"all": (), "train": (Share(held_out, 1),), "validation": (Share(0, held_out),)}
    return Selection(shares[rows.split], examples.min_tokens, examples.dedupe)


def _check_pairs(documents: Documents, objective: ObjectiveName, too_long: TooLong) -> None:
    if documents.holds["pairs"] < len(documents):
        raise CorpusmillError(
            f"{documents.folder} holds preference pairs and other documents, whose rows differ. "
            "Prepare them as two corpora."
        )
    if objective != "causal" or too_long == "split":
        raise CorpusmillError(
            f"{documents.folder} holds preference pairs. Their objective is causal, and one that "
            "is too long is cut or dropped."
        )


def _hashes(documents: Documents, names: tuple[str, ...]) -> tuple[int, ...]:
    known = sorted(documents.names.values())
    found = [fields.match(known, name) for name in names]
    for name in (name for name, match in zip(names, found, strict=True) if match is None):
        there = (
            f"It has {first_few(known, 20)}"
            if known
            else "Only a template or an example has fields"
        )
        raise CorpusmillError(
            f"--cut-field {name} is not a field or role in {documents.folder}. "
            f"{there}.{suggestion(name, known)}"
        )
    return tuple(sorted(name_hash(name or "") for name in found))
