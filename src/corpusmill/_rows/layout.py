"""A layout is all that decides which tokens lie in which row. This builds one from the settings."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import suggestion
from corpusmill._base.units import first_few
from corpusmill._read import fields
from corpusmill._rows.filters import filters_of
from corpusmill._rows.fim import MARKER_COUNT, Fim
from corpusmill._rows.packing import PACKERS, Packer
from corpusmill._rows.settings import DocumentSettings, ObjectiveName, RowSettings, TooLong
from corpusmill._rows.subset import Share, Subset
from corpusmill._rows.truncation import PromptTruncator, Truncator
from corpusmill._store.documents import Documents
from corpusmill._store.table import Bools, DocumentTable
from corpusmill._tokenize.spans import name_hash
from corpusmill._tokenize.tokenizer import TokenizerInfo


class Framing(NamedTuple):
    """The frame: the ids that go before (`head`) and after (`tail`) a document's tokens.

    A causal model has one frame around the whole document, and a masked model has one around each
    piece. The document "a b c d", split over two rows, becomes

        BOS a b      | c d EOS          if `each_piece` is false
        CLS a b SEP  | CLS c d SEP      if it is true
    """

    head: list[int]
    tail: list[int]
    each_piece: bool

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
            raise tokenizer.missing_eos_error()
        return cls(tokenizer.prefix, [tokenizer.eos], each_piece=False)

    def found_in(self, table: DocumentTable) -> tuple[Bools, Bools]:
        """Tell which documents already start with the head, and which already end with the tail.

        The table knows only a document's first and last id, so a longer head or tail is never
        found. A document's only token cannot be both.
        """
        has_head = table.first_ids == (self.head[0] if len(self.head) == 1 else -1)
        has_tail = table.last_ids == (self.tail[0] if len(self.tail) == 1 else -1)
        return has_head, has_tail & (table.lengths > has_head)


@dataclass(frozen=True)
class Layout:
    """All that decides a plan, apart from the corpus. Its hash is the plan's key."""

    seq_len: int
    framing: Framing
    packer: type[Packer]
    gap: int = 0  # This much padding lies between two pieces of a row.
    subset: Subset = field(default_factory=Subset)
    # A document that is longer than a row is split, truncated ("cut") or dropped. Under "auto" it
    # is truncated if it has text that is not trained on, and split otherwise.
    too_long: TooLong = "split"
    truncator: Truncator | None = None  # Without one, a document that may not be split is dropped.
    drops_ties: bool = False  # A preference pair is left out if truncation makes its sides equal.
    fim: Fim | None = None
    fim_seed: int = 0  # It decides which documents are rearranged.
    shortest_piece: int = 0  # A piece with fewer tokens, its frame included, is left out.
    shortest_row: int = 0  # A row with fewer tokens is left out.
    needs_target: bool = False  # A row with nothing to train on is left out.
    # This many tokens after an image stay in its row. A format that shifts the labels needs that,
    # because the last token of its row is a label and no input.
    image_margin: int = 0
    most_images: int = 0  # `ConcatPacker` puts at most this many images in a row. 0 sets no limit.

    def __post_init__(self) -> None:
        frame = len(self.framing.head) + len(self.framing.tail)
        if self.fim:
            overhead = frame + MARKER_COUNT
        elif self.framing.each_piece:
            overhead = frame
        else:
            overhead = 0
        if self.seq_len <= overhead:
            raise CorpusmillError(
                f"A row of {self.seq_len} tokens has no room for text beside its "
                f"{overhead} special tokens. Raise seq_len."
            )


def usual_objective(documents: Documents) -> ObjectiveName:
    """Choose mlm for plain text under a tokenizer like BERT's, and causal for all else."""
    roles = documents.tokenizer.roles
    is_like_bert = "mask" in roles and "eos" not in roles
    return "mlm" if is_like_bert and not documents.holds["examples"] else "causal"


def with_usual_choices(documents: Documents, given: RowSettings) -> RowSettings:
    """Fill in the objective and the packing that suit the corpus, where none is given."""
    packing = given.packing or ("best-fit" if documents.holds["examples"] else "concat")
    if documents.holds["pairs"]:  # Each half of a pair needs a row to itself, whatever was given.
        packing = "none"
    # The rows of dpo are those of causal.
    objective = "causal" if given.objective == "dpo" else given.objective
    return replace(given, objective=objective or usual_objective(documents), packing=packing)


def layout_of(
    documents: Documents,
    rows: RowSettings,
    per_document: DocumentSettings,
    needs_target: bool,
    careful_cuts: bool,
) -> Layout:
    """Check the settings against the corpus. `rows` must come from `with_usual_choices`."""
    assert rows.objective
    assert rows.packing
    if documents.holds["pairs"]:
        _check_pairs(documents, rows.objective, per_document.too_long)
    if rows.objective == "fim" and documents.holds["examples"]:
        raise CorpusmillError(
            f"{documents.folder} has text that is not trained on, which fill-in-the-middle would "
            "move behind its targets. Use the objective causal."
        )
    too_long = _resolve_too_long(documents, rows, per_document)
    framing = Framing.of(documents.tokenizer, rows.objective)
    fim = Fim.of(documents.load_tokenizer(), per_document) if rows.objective == "fim" else None
    truncator = None
    if too_long in ("auto", "cut"):
        names = _field_hashes(documents, per_document.cut_field)
        truncator = PromptTruncator(per_document.cut_side, names, careful_cuts and not names)
    return Layout(
        seq_len=rows.seq_len,
        framing=framing,
        packer=PACKERS[rows.packing],
        gap=rows.gap,
        subset=subset_of(rows, per_document),
        too_long=too_long,
        truncator=truncator,
        drops_ties=careful_cuts and bool(truncator and documents.holds["pairs"]),
        fim=fim,
        fim_seed=rows.seed if fim else 0,  # Without fim, all seeds share one plan.
        needs_target=needs_target or bool(documents.holds["examples"]),
    )


def subset_of(rows: RowSettings, per_document: DocumentSettings) -> Subset:
    """Take the split that `rows` names, less what the filters of `per_document` leave out."""
    held_out = rows.validation_fraction
    shares = {"all": (), "train": (Share(held_out, 1),), "validation": (Share(0, held_out),)}
    by_prompt = per_document.split_by == "prompt"
    return Subset(shares[rows.split], filters_of(per_document), by_prompt=by_prompt)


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


def _resolve_too_long(
    documents: Documents, rows: RowSettings, per_document: DocumentSettings
) -> TooLong:
    """Decide what becomes of long documents. "auto" remains only if each must decide for itself."""
    too_long = per_document.too_long
    if too_long == "auto" and per_document.cut_field:
        too_long = "cut"
    if too_long == "cut" and (rows.packing == "concat" or rows.objective == "fim"):
        raise CorpusmillError(
            "Under the packing concat or the objective fim a document goes on in the next row, so "
            "nothing is cut. Use the packing best-fit or none, or do not ask for cutting."
        )
    if too_long == "auto" and (rows.packing == "concat" or not documents.holds["examples"]):
        return "split"
    return too_long


def _field_hashes(documents: Documents, names: tuple[str, ...]) -> tuple[int, ...]:
    """Find the fields that --cut-field names, and return the hashes that their marks carry."""
    known, hashes = sorted(documents.names.values()), []
    for name in names:
        match = fields.match(known, name)
        if match is None:
            if known:
                hint = f"It has {first_few(known, 20)}"
            else:
                hint = "Only a template or an example has fields"
            raise CorpusmillError(
                f"--cut-field {name} is not a field or role in {documents.folder}. "
                f"{hint}.{suggestion(name, known)}"
            )
        hashes.append(name_hash(match))
    return tuple(sorted(hashes))
