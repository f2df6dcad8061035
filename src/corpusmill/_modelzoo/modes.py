"""Each mode and objective as a layout of the corpus, and the form that its rows are written in."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from corpusmill._export.samples import MaskedFormat, PairFormat, SampleFormat, ShiftedFormat
from corpusmill._modelzoo import fitting, forms
from corpusmill._modelzoo.config import Config
from corpusmill._modelzoo.keys import Truncation
from corpusmill._modelzoo.shape.generators import make_generator
from corpusmill._modelzoo.shape.settings import ModelZooSettings
from corpusmill._modelzoo.tokenizer import Vocabulary
from corpusmill._rows.fim import Fim
from corpusmill._rows.layout import Framing, Layout
from corpusmill._rows.packing import BinPacker, ConcatPacker, Packer
from corpusmill._rows.selection import Selection
from corpusmill._store.documents import Documents

_NO_FRAME = Framing([], [], each_piece=False)


class Recipe(NamedTuple):
    layout: Layout
    form: SampleFormat
    each: int = 1  # rows of the layout in a sample


def check(config: Config, vocabulary: Vocabulary) -> None:
    """What can be refused before anything is tokenized."""
    data = config.dataset
    if data.training_objective == "mlm" and "mask" not in vocabulary.tokenizer.info.roles:
        raise config.error(
            "dataset.training_objective", "the tokenizer has no mask token. Choose one that has"
        )
    for key in ("fim_prefix_tok", "fim_middle_tok", "fim_suffix_tok") * (
        data.training_objective == "fim"
    ):
        if getattr(data, key) not in vocabulary.ids:
            raise config.error(
                f"dataset.{key}",
                f"{getattr(data, key)} is not in the vocabulary. Name a token that is",
            )
    _truncation(config)


def _truncation(config: Config) -> Truncation | None:
    given = config.dataset.truncate_to_msl
    is_given = config.setup.mode == "finetuning" and given
    return config.section(Truncation, given, "dataset.truncate_to_msl") if is_given else None


@dataclass
class Modes:
    config: Config
    vocabulary: Vocabulary
    shape: ModelZooSettings
    documents: Documents
    length: int

    def recipe(self, selection: Selection) -> Recipe:
        setup, objective = self.config.setup, self.config.dataset.training_objective
        if setup.mode == "pretraining":
            make = {"mlm": self._masked, "bert_pretraining": self._bert}.get(
                objective or "", self._causal
            )
        else:
            others = {"finetuning": self._finetuning, "dpo": self._dpo, "custom": self._custom}
            make = others.get(setup.mode, self._embedding)
        layout, form, each = make()
        selection = selection._replace(needs_target=setup.mode == "finetuning")
        return Recipe(replace(layout, selection=selection), form, each)

    @property
    def _base(self) -> tuple[int, int, int | None]:
        return self.length, self.vocabulary.pad, self.vocabulary.eos

    @property
    def _shortest(self) -> int:
        """One token alone has no label."""
        return max(self.config.processing.min_sequence_len, 2)

    @property
    def _as_one_text(self) -> Framing:
        info = self.vocabulary.tokenizer.info
        return Framing(info.prefix, info.suffix, each_piece=True)

    def _shifted(self, head: int, short_chance: float) -> ShiftedFormat:
        data = self.config.dataset
        return ShiftedFormat(
            *self._base,
            head=head,
            has_spans=data.use_vsl,
            is_inverted=self.config.processing.inverted_mask,
            short_chance=0.0 if data.is_multimodal else short_chance,
            images=self.shape.max_num_img,
            patches=self.shape.num_patches,
            keeps_placeholder=data.use_single_image_token,
        )

    def _causal(self) -> Recipe:
        data, processing, eos = self.config.dataset, self.config.processing, self.vocabulary.eos
        is_packed = not data.is_multimodal if data.pack_sequences is None else data.pack_sequences
        is_packed &= not data.use_vsl
        fim = None
        if data.training_objective == "fim":
            names = (data.fim_prefix_tok, data.fim_suffix_tok, data.fim_middle_tok)
            markers = tuple(self.vocabulary.ids[name or ""] for name in names)
            fim = Fim(data.fim_rate or 0, data.spm_rate or 0, markers)
        packer: type[Packer] = ConcatPacker if is_packed else BinPacker
        if data.use_vsl:
            packer = fitting.LongestFirstShifted
        elif data.split_text_to_tokenize and not fim:
            packer = fitting.Overlapping if is_packed else fitting.OverlappingAlone
        head = self.vocabulary.tokenizer.info.prefix
        layout = Layout(
            self.length + 1,
            Framing(head, [] if eos is None else [eos], each_piece=False),
            packer,
            fim=fim,
            fim_seed=processing.seed if fim else 0,
            shortest_piece=0 if is_packed else self._shortest,
            shortest_row=self._shortest if is_packed else 0,
            image_margin=2 * data.is_multimodal,
            most_images=self.shape.max_num_img,
        )
        return Recipe(layout, self._shifted(len(head), processing.short_seq_prob))

    def _masked(self) -> Recipe:
        data, ids, info = self.config.dataset, self.vocabulary.ids, self.vocabulary.tokenizer.info
        spared = [info.roles[role] for role in ("cls", "pad", "eos", "unk") if role in info.roles]
        excluded = tuple(sorted({ids[name] for name in data.excluded_tokens if name in ids}))
        mask = info.roles["mask"]
        masking = forms.Masking(
            data.mlm_fraction, mask, (*spared, *info.prefix), excluded, info.vocab_size
        )
        packer = fitting.LongestFirst if data.use_vsl else BinPacker
        layout = Layout(
            self.length, self._as_one_text, packer, too_long="cut", cutter=fitting.KeepStart()
        )
        gathered = data.mlm_fraction * data.mlm_with_gather
        return Recipe(
            layout,
            MaskedFormat(*self._base, masking, mask, data.ignore_index, gathered, data.use_vsl),
        )

    def _bert(self) -> Recipe:
        framing, least = (
            self._as_one_text._replace(each_piece=False),
            self.config.processing.min_sequence_len,
        )
        layout = Layout(self.length, framing, BinPacker, shortest_piece=least)
        if self.config.dataset.truncate_to_msl:
            layout = replace(layout, too_long="cut", cutter=fitting.KeepStart())
        return Recipe(layout, forms.Encoded(*self._base, self.documents))

    def _finetuning(self) -> Recipe:
        packer = fitting.MergingBack if self.config.dataset.use_vsl else BinPacker
        layout = Layout(
            self.length, _NO_FRAME, packer, too_long="drop", shortest_piece=self._shortest
        )
        if given := _truncation(self.config):
            least = self.length if given.max_turn_length is None else given.max_turn_length
            cutter = fitting.Turns(given.prompt_truncation_mode == "keep_end", least)
            layout = replace(layout, too_long="cut", cutter=cutter)
        return Recipe(layout, self._shifted(0, 0.0))

    def _dpo(self) -> Recipe:
        cutter = fitting.PromptThenAnswer(self.config.dataset.max_prompt_length)
        layout = Layout(self.length, _NO_FRAME, BinPacker, too_long="cut", cutter=cutter)
        return Recipe(layout, PairFormat(*self._base), 2)

    def _embedding(self) -> Recipe:
        layout = Layout(
            self.length, self._as_one_text, BinPacker, too_long="cut", cutter=fitting.KeepStart()
        )
        form = forms.Encoded(*self._base, self.documents, self.shape.mode == "embedding_generation")
        return Recipe(layout, form, forms.texts_each(self.documents))

    def _custom(self) -> Recipe:
        shape = self.shape
        generator = make_generator(shape.token_generator, shape.params, shape.tokenizer_folder)
        features = list(getattr(generator, "features", None) or [])
        return Recipe(Layout(1, _NO_FRAME, BinPacker), forms.Generated(self.documents, features))
