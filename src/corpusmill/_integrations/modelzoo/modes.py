"""Each mode and training objective, as a layout of the corpus and a format for its samples."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.hashing import draws
from corpusmill._export.outputs import Counts
from corpusmill._export.samples import (
    BaseFormat,
    MaskedFormat,
    PairFormat,
    Sample,
    SampleFormat,
    ShiftedFormat,
)
from corpusmill._integrations.modelzoo import packing
from corpusmill._integrations.modelzoo.config import FIM_TOKEN_KEYS, Config, Truncation
from corpusmill._integrations.modelzoo.generators import build_generator, stored_arrays
from corpusmill._integrations.modelzoo.shape_settings import ModelZooSettings
from corpusmill._integrations.modelzoo.splits import OutputSplit
from corpusmill._integrations.modelzoo.tokenizer import ConfiguredTokenizer
from corpusmill._rows.fim import Fim
from corpusmill._rows.layout import Framing, Layout
from corpusmill._rows.packing import BinPacker, ConcatPacker, Packer
from corpusmill._rows.source import PackedRow
from corpusmill._rows.subset import Subset
from corpusmill._rows.truncation import Truncator
from corpusmill._store.documents import Documents

_NO_FRAME = Framing([], [], each_piece=False)


@dataclass(frozen=True)
class FixedFractionMasking:
    """ModelZoo's MLM masking, which predicts a fixed fraction of a row's tokens, rounded down.

    Of those, 80% become the mask token, 10% become a random token, and 10% stay as they are.
    """

    fraction: float
    mask_id: int
    unmaskable_ids: tuple[int, ...]
    excluded_ids: tuple[int, ...]  # They are sorted, and are never the random token.
    vocab_size: int

    def __call__(self, row: PackedRow, *key: object) -> NDArray[np.int64]:
        ids = row.ids
        candidates = np.flatnonzero(~np.isin(ids[: row.size], self.unmaskable_ids))
        priorities, actions, replacements = draws(3 * len(candidates), "mask", *key).reshape(3, -1)
        picks = np.argsort(priorities, kind="stable")[: int(self.fraction * len(candidates))]
        targets, tenths = candidates[picks], actions[picks] % 10

        # Each random id is drawn from a shorter range, and then steps over the excluded ids.
        allowed = np.uint64(self.vocab_size - len(self.excluded_ids))
        random_ids = (replacements[picks] % allowed).astype(np.int64)
        for excluded in self.excluded_ids:
            random_ids += random_ids >= excluded

        labels = np.full(len(ids), -1)
        labels[targets] = ids[targets]
        ids[targets] = np.select(
            [tenths < 8, tenths == 8], [self.mask_id, random_ids], ids[targets]
        )
        return labels


@dataclass(frozen=True)
class EncoderFormat(BaseFormat):
    """A sample without labels, for BERT and embedding models: ids, attention and token types.

    For embedding training, the first row is the question, the second is the positive context, and
    the rest are negative contexts, whose token type is 1.
    """

    documents: Documents = field(repr=False, compare=False)
    has_id: bool = False

    @property
    def features(self) -> list[str]:
        return ["input_ids", "attention_mask", "token_type_ids"]

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        arrays = []
        for number, row in enumerate(rows):
            data = self.new_data(0, 0, 1 if number > 1 else 0)
            data[0] = row.ids
            data[1, : row.size] = 1
            self.count_tokens(counts, data[0], row.size)
            arrays.append(data)
        sample: Sample = {"data": arrays[0]}
        if self.has_id:
            sample["id"] = np.array([self.documents.note(rows[0].pieces[0].document).id], np.int32)
        if len(arrays) > 1:
            sample["context_data"] = np.stack(arrays[1:], axis=1)
        return sample


@dataclass
class GeneratedFormat:
    """A token generator's stored arrays. Each row holds one dummy token, which picks a sample."""

    documents: Documents = field(repr=False, compare=False)
    features: list[str]

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        start, arrays, record_counts = _generator_result(self.documents, rows[0].pieces[0].document)
        index = int(rows[0].places[0]) - start
        if index == 0:  # A record's counters are added once, with its first sample.
            counts.update(record_counts)
        return {name: values[index, ...] for name, values in arrays.items()}


@lru_cache(16)
def _generator_result(documents: Documents, number: int) -> tuple[int, Sample, dict[str, int]]:
    """Return where a document starts among the corpus's tokens, its arrays and its counters."""
    note = documents.note(number)
    return int(documents.table(number, number + 1).starts[0]), stored_arrays(note), note.counts


class SampleSpec(NamedTuple):
    """How a corpus becomes samples: the layout makes rows, and the format turns those to arrays."""

    layout: Layout
    format: SampleFormat
    rows_per_sample: int = 1


def check_mode(config: Config, tokenizer: ConfiguredTokenizer) -> None:
    """Refuse now what `sample_spec` would fail on only after everything is tokenized."""
    dataset = config.dataset
    if dataset.training_objective == "mlm" and "mask" not in tokenizer.tokenizer.info.roles:
        raise config.error(
            "dataset.training_objective", "the tokenizer has no mask token. Choose one that has"
        )
    if dataset.training_objective == "fim":
        for key in FIM_TOKEN_KEYS:
            token = getattr(dataset, key)
            if token not in tokenizer.token_ids:
                raise config.error(
                    f"dataset.{key}", f"{token} is not in the vocabulary. Name a token that is"
                )
    _parse_truncation(config)


def sample_spec(
    config: Config,
    tokenizer: ConfiguredTokenizer,
    settings: ModelZooSettings,
    documents: Documents,
    split: OutputSplit,
) -> SampleSpec:
    """Return how one split of the corpus becomes samples under the configuration's mode."""
    modes = _Modes(config, tokenizer, settings, documents, split.seq_len)
    match config.setup.mode, config.dataset.training_objective:
        case "pretraining", "mlm":
            spec = modes.mlm()
        case "pretraining", "bert_pretraining":
            spec = modes.bert()
        case "pretraining", _:
            spec = modes.causal()
        case "finetuning", _:
            spec = modes.finetuning()
        case "dpo", _:
            spec = modes.dpo()
        case "custom", _:
            spec = modes.custom()
        case _:
            spec = modes.embedding()
    subset = Subset(split.shares, needs_target=config.setup.mode == "finetuning")
    return spec._replace(layout=replace(spec.layout, subset=subset))


@dataclass
class _Modes:
    """What the modes draw on, with one public method for each."""

    config: Config
    tokenizer: ConfiguredTokenizer
    settings: ModelZooSettings
    documents: Documents
    seq_len: int

    def causal(self) -> SampleSpec:
        """Lay out rows of one more token than `seq_len`, which the shift takes off again."""
        dataset, processing = self.config.dataset, self.config.processing
        is_packed = dataset.pack_sequences
        if is_packed is None:
            is_packed = not dataset.is_multimodal
        fim = self._fim()
        packer: type[Packer]
        if dataset.use_vsl:
            packer = packing.ShiftedNextFitPacker
            is_packed = False
        elif dataset.split_text_to_tokenize and not fim:
            packer = (
                packing.OverlappingPacker if is_packed else packing.PerDocumentOverlappingPacker
            )
        else:
            packer = ConcatPacker if is_packed else BinPacker
        bos = self.tokenizer.tokenizer.info.prefix
        eos = [] if self.tokenizer.eos_id is None else [self.tokenizer.eos_id]
        layout = Layout(
            self.seq_len + 1,
            Framing(bos, eos, each_piece=False),
            packer,
            fim=fim,
            fim_seed=processing.seed if fim else 0,
            shortest_piece=0 if is_packed else self._min_length,
            shortest_row=self._min_length if is_packed else 0,
            # ModelZoo starts a new row for an image that would bring this one to `seq_len` tokens.
            image_margin=2 if dataset.is_multimodal else 0,
            most_images=self.settings.max_num_img,
        )
        short_seq_prob = 0.0 if dataset.is_multimodal else processing.short_seq_prob
        return SampleSpec(layout, self._shifted_format(len(bos), short_seq_prob))

    def mlm(self) -> SampleSpec:
        dataset, token_ids = self.config.dataset, self.tokenizer.token_ids
        info = self.tokenizer.tokenizer.info
        special = [info.roles[role] for role in ("cls", "pad", "eos", "unk") if role in info.roles]
        excluded = {token_ids[token] for token in dataset.excluded_tokens if token in token_ids}
        masking = FixedFractionMasking(
            fraction=dataset.mlm_fraction,
            mask_id=info.roles["mask"],
            unmaskable_ids=(*special, *info.prefix),
            excluded_ids=tuple(sorted(excluded)),
            vocab_size=info.vocab_size,
        )
        format = MaskedFormat(
            *self._base_fields,
            masking=masking,
            mask_id=masking.mask_id,
            ignore_index=dataset.ignore_index,
            gathered_fraction=dataset.mlm_fraction if dataset.mlm_with_gather else 0.0,
            use_vsl=dataset.use_vsl,
        )
        packer = packing.NextFitPacker if dataset.use_vsl else BinPacker
        layout = Layout(self.seq_len, self._tokenizer_framing(each_piece=True), packer)
        return SampleSpec(_truncating(layout, packing.KeepStartTruncator()), format)

    def bert(self) -> SampleSpec:
        layout = Layout(
            self.seq_len,
            self._tokenizer_framing(each_piece=False),
            BinPacker,
            shortest_piece=self.config.processing.min_sequence_len,
        )
        if self.config.dataset.truncate_to_msl:
            layout = _truncating(layout, packing.KeepStartTruncator())
        return SampleSpec(layout, EncoderFormat(*self._base_fields, self.documents))

    def finetuning(self) -> SampleSpec:
        """Lay out examples of at most `seq_len` tokens. ModelZoo allows no more for the shift."""
        packer = packing.BackwardMergePacker if self.config.dataset.use_vsl else BinPacker
        layout = Layout(
            self.seq_len, _NO_FRAME, packer, too_long="drop", shortest_piece=self._min_length
        )
        if truncation := _parse_truncation(self.config):
            turn_length = truncation.max_turn_length
            truncator = packing.TurnTruncator(
                keeps_prompt_end=truncation.prompt_truncation_mode == "keep_end",
                max_turn_length=self.seq_len if turn_length is None else turn_length,
            )
            layout = _truncating(layout, truncator)
        return SampleSpec(layout, self._shifted_format(bos_length=0, short_seq_prob=0.0))

    def dpo(self) -> SampleSpec:
        truncator = packing.PairTruncator(self.config.dataset.max_prompt_length)
        layout = _truncating(Layout(self.seq_len, _NO_FRAME, BinPacker), truncator)
        return SampleSpec(layout, PairFormat(*self._base_fields), rows_per_sample=2)

    def embedding(self) -> SampleSpec:
        layout = Layout(self.seq_len, self._tokenizer_framing(each_piece=True), BinPacker)
        has_id = self.settings.mode == "embedding_generation"
        return SampleSpec(
            _truncating(layout, packing.KeepStartTruncator()),
            EncoderFormat(*self._base_fields, self.documents, has_id),
            rows_per_sample=_texts_per_document(self.documents),
        )

    def custom(self) -> SampleSpec:
        """Lay out one row for each dummy token, and so for each of the generator's samples."""
        features = list(getattr(build_generator(self.settings), "features", None) or [])
        layout = Layout(1, _NO_FRAME, BinPacker)
        return SampleSpec(layout, GeneratedFormat(self.documents, features))

    @property
    def _base_fields(self) -> tuple[int, int, int | None]:
        """Return the fields of `BaseFormat`."""
        return self.seq_len, self.tokenizer.pad_id, self.tokenizer.eos_id

    @property
    def _min_length(self) -> int:
        """Return the fewest tokens that a causal sequence may have. One alone has no label."""
        return max(self.config.processing.min_sequence_len, 2)

    def _tokenizer_framing(self, each_piece: bool) -> Framing:
        info = self.tokenizer.tokenizer.info
        return Framing(info.prefix, info.suffix, each_piece=each_piece)

    def _fim(self) -> Fim | None:
        dataset = self.config.dataset
        if dataset.training_objective != "fim":
            return None
        tokens = (dataset.fim_prefix_tok, dataset.fim_suffix_tok, dataset.fim_middle_tok)
        markers = tuple(self.tokenizer.token_ids[token or ""] for token in tokens)
        return Fim(dataset.fim_rate or 0, dataset.spm_rate or 0, markers)

    def _shifted_format(self, bos_length: int, short_seq_prob: float) -> ShiftedFormat:
        return ShiftedFormat(
            *self._base_fields,
            bos_length=bos_length,
            use_vsl=self.config.dataset.use_vsl,
            inverted_mask=self.config.processing.inverted_mask,
            short_seq_prob=short_seq_prob,
            max_num_img=self.settings.max_num_img,
            num_patches=self.settings.num_patches,
            use_single_image_token=self.config.dataset.use_single_image_token,
        )


def _truncating(layout: Layout, truncator: Truncator) -> Layout:
    return replace(layout, too_long="cut", truncator=truncator)


def _parse_truncation(config: Config) -> Truncation | None:
    given = config.dataset.truncate_to_msl
    if config.setup.mode != "finetuning" or not given:
        return None
    return config.parse(Truncation, given, "dataset.truncate_to_msl")


def _texts_per_document(documents: Documents) -> int:
    """Return how many texts each document has. An HDF5 dataset needs that to be one number."""
    expected = 0
    for table in documents.tables(1 << 16):
        expected = expected or int(table.mark_counts[0])
        differing = np.flatnonzero(table.mark_counts != expected)
        if len(differing):
            file, unit, number = documents.origin(int(table.numbers[differing[0]]))
            contexts = table.mark_counts[differing[0]] - 1
            raise CorpusmillError(
                f"{display_path(file)}, {unit} {number}: the record has {contexts} contexts, "
                f"and the first has {expected - 1}. Have the hook give each the same number."
            )
    return expected
