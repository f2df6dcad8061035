"""The keys of a ModelZoo configuration with their defaults, and reading and checking the file."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import PositiveInt, expectation, read_yaml, suggestion

S = TypeVar("S", bound=Struct)

Natural = Annotated[int, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Kibibytes = Annotated[float, Meta(gt=0)]
IntegerDtype = Literal[
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"
]
MAX_SEQ_LENGTH = 1 << 24


class Setup(Struct, kw_only=True):
    """The section `setup`, which names the inputs, the output folder and the mode."""

    data: dict[str, Any]
    output_dir: str
    mode: Literal[
        "pretraining",
        "finetuning",
        "dpo",
        "nlg",
        "embedding_training",
        "embedding_generation",
        "custom",
    ]
    metadata_files: str | list[str] | None = None
    token_generator: str | None = None
    processes: Natural = 0
    image_dir: str | None = None
    data_splits: dict[str, dict[str, Any]] | None = None
    context_splits: dict[str, Any] | None = None
    data_splits_dir: str | None = None
    num_nodes: PositiveInt = 1
    rank: Natural = 0
    slurm: Any = None


class Processing(Struct, kw_only=True):
    """The section `processing`, which names the tokenizer, the read hook and the row length."""

    huggingface_tokenizer: str | None = None
    custom_tokenizer: str | None = None
    tokenizer_params: dict[str, Any] = {}
    eos_id: Natural | None = None
    pad_id: Natural | None = None
    max_seq_length: Annotated[int, Meta(ge=2, le=MAX_SEQ_LENGTH)] = 2048
    min_sequence_len: Natural = 10
    read_hook: str
    read_hook_kwargs: dict[str, Any]
    use_ftfy: bool = True
    ftfy_normalizer: Literal["NFC", "NFKC", "NFD", "NFKD"] = "NFC"
    wikitext_detokenize: bool = False
    short_seq_prob: Probability = 0.0
    seed: int = 0
    inverted_mask: bool = False
    input_ids_dtype: IntegerDtype = "int32"
    input_mask_dtype: IntegerDtype = "int32"
    semantic_loss_weight: dict[str, float | bool] = {}
    semantic_drop_mask: dict[str, bool] = {}
    semantic_attention_mask: dict[str, bool] = {}
    end_of_turn_token: str | None = None
    read_chunk_size: Kibibytes = 1024
    write_chunk_size: Kibibytes = 1024
    write_in_batch: bool = False
    shuffle: bool = False
    shuffle_seed: int = 0
    split_seed: int = 0
    resume_from_checkpoint: bool = False
    token_limit: PositiveInt | None = None
    fraction_of_RAM_alloted: Annotated[float, Meta(gt=0, le=1)] | None = None
    UNSAFE_skip_jsonl_decoding_errors: bool = False


class Truncation(Struct):
    """The value of `dataset.truncate_to_msl` in fine-tuning."""

    prompt_truncation_mode: Literal["keep_start", "keep_end"] = "keep_end"
    max_turn_length: Natural | None = None


class Dataset(Struct, kw_only=True):
    """The section `dataset`, which has the keys of single modes and training objectives."""

    training_objective: Literal["mlm", "fim", "bert_pretraining"] | None = None
    pack_sequences: bool | None = None
    use_vsl: bool = False
    fold_long_doc: bool = True
    position_ids_dtype: IntegerDtype = "int32"
    split_text_to_tokenize: bool = False
    chunk_len_to_split: PositiveInt = 2000
    remove_bos_in_chunks: bool = False
    mlm_fraction: Probability = 0.15
    mlm_with_gather: bool = False
    ignore_index: int = -100
    excluded_tokens: tuple[str, ...] = ("<cls>", "<pad>", "<eos>", "<unk>", "<null_1>", "<mask>")
    fim_rate: Probability | None = None
    spm_rate: Probability | None = None
    fim_prefix_tok: str | None = None
    fim_middle_tok: str | None = None
    fim_suffix_tok: str | None = None
    sep_token: str | UnsetType | None = UNSET  # UNSET means the tokenizer's, and None means none.
    chat_template: str | None = None
    truncate_to_msl: bool | dict[str, Any] = False
    max_prompt_length: PositiveInt = 512
    response_delimiter: str = "<response>"
    is_multimodal: bool = False
    max_num_img: PositiveInt = 1
    num_patches: PositiveInt = 1
    image_token: str = "<special_image_token>"
    register_special_image_token: bool = True
    use_single_image_token: bool = False


# ModelZoo's own example files still have these keys of earlier releases, and it ignores them.
OBSOLETE_KEYS = {
    "assistant_role",
    "user_role",
    "tokenizer_type",
    "system_prompt_style",
    "write_remainder",
    "max_chunk_size",
    "display_pbar",
}
FIM_TOKEN_KEYS = ("fim_prefix_tok", "fim_middle_tok", "fim_suffix_tok")

_SECTIONS: dict[str, type[Struct]] = {"setup": Setup, "processing": Processing, "dataset": Dataset}
# For any other key, null means the default.
_KEYS_THAT_KEEP_NULL = ("sep_token", "ftfy_normalizer")
_NO_SLURM = (
    "corpusmill submits no SLURM jobs. Remove the key to use all the cores of this machine. For a "
    "cluster, also start Ray on its nodes and give --ray auto"
)
_NO_NLG = (
    "nlg is not supported: it always crashes in ModelZoo. For records that hold token ids, use "
    "`corpusmill prepare --ids-key`, then `corpusmill export --format hdf5`"
)


@dataclass
class Config:
    """A configuration whose keys have been checked."""

    path: str
    given: dict[str, dict[str, Any]]  # These are the sections as written, without defaults.
    setup: Setup
    processing: Processing
    dataset: Dataset
    ignored_keys: set[str]  # The user is warned of each.

    def error(self, key: str, message: str) -> CorpusmillError:
        """Return an error that names the file and the key."""
        return _error(self.path, key, message)

    def parse(self, kind: type[S], values: Any, key: str) -> S:
        """Check the mapping that is nested under `key`, and return it as a `kind`."""
        return _parse(self.path, kind, values, key)


def read_config(path: str) -> Config:
    """Read the YAML file, and refuse unknown keys, wrong values and keys that contradict."""
    given = read_yaml(Path(path).expanduser())
    for name in given:
        if name not in _SECTIONS:
            hint = suggestion(str(name), _SECTIONS)
            hint = hint or " The sections are setup, processing and dataset"
            raise _error(path, str(name), f"there is no such section.{hint}")
    given = {name: given.get(name) or {} for name in _SECTIONS}
    setup = _parse(path, Setup, given["setup"], "setup")
    is_custom = setup.mode == "custom"  # A token generator may read keys of its own.
    config = Config(
        path,
        given=copy.deepcopy(given),
        setup=setup,
        processing=_parse(path, Processing, given["processing"], "processing", is_custom),
        dataset=_parse(path, Dataset, given["dataset"], "dataset", is_custom),
        ignored_keys={
            f"{name}.{key}" for name, keys in given.items() for key in OBSOLETE_KEYS & keys.keys()
        },
    )
    _check_setup_and_processing(config)
    _check_dataset(config)
    return config


def import_path(name: str) -> str:
    """Return `module:object`, which ModelZoo's documentation also writes as `module.object`."""
    return name if ":" in name else ":".join(name.rsplit(".", 1))


def _error(path: str, key: str, message: str) -> CorpusmillError:
    period = "" if message.endswith("?") else "."
    return CorpusmillError(f"{path}, {key}: {message}{period}")


def _parse(path: str, kind: type[S], values: Any, key: str, allow_unknown: bool = False) -> S:
    if not isinstance(values, dict):
        raise _error(path, key, "this must hold keys with their values. Check the indentation")
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    parsed = {}
    for name, value in values.items():
        if name not in fields:
            if not allow_unknown and name not in OBSOLETE_KEYS:
                raise _error(path, f"{key}.{name}", _unknown_key_message(str(name), list(fields)))
        elif value is not None or name in _KEYS_THAT_KEEP_NULL:
            if name == "token_limit" and isinstance(value, str):  # YAML reads 1e9 as a string.
                value = value.replace("_", "")
            try:
                parsed[name] = msgspec.convert(value, fields[name].type, strict=False)
            except msgspec.ValidationError as error:
                expected = expectation(fields[name].type, error)
                raise _error(path, f"{key}.{name}", f"it cannot be {value!r}. {expected}") from None
    for name, field in fields.items():
        if field.required and name not in parsed:
            raise _error(path, f"{key}.{name}", "this key is needed. Add it")
    return kind(**parsed)


def _unknown_key_message(name: str, siblings: list[str]) -> str:
    section_of = {
        key: section for section, kind in _SECTIONS.items() for key in kind.__struct_fields__
    }
    if name in section_of:
        return f"this key belongs under {section_of[name]}. Move it there"
    hint = suggestion(name, siblings) or suggestion(name, section_of)
    return f"there is no such key.{hint or ' Remove it'}"


def _check_setup_and_processing(config: Config) -> None:
    setup, processing = config.setup, config.processing
    if setup.slurm:
        raise config.error("setup.slurm", _NO_SLURM)
    if setup.num_nodes > 1 or setup.rank:
        raise config.error("setup.num_nodes", _NO_SLURM)
    if setup.mode == "nlg":
        raise config.error("setup.mode", _NO_NLG)
    if processing.read_hook.endswith("nlg_read_hook"):
        raise config.error("processing.read_hook", _NO_NLG)
    if (setup.mode == "custom") != bool(setup.token_generator):
        raise config.error(
            "setup.token_generator", "this key and `mode: custom` go together. Give both or neither"
        )
    if bool(processing.huggingface_tokenizer) == bool(processing.custom_tokenizer):
        raise config.error(
            "processing.huggingface_tokenizer", "give either this or custom_tokenizer"
        )
    for name, weight in processing.semantic_loss_weight.items():
        if weight % 1:
            raise config.error(
                f"processing.semantic_loss_weight.{name}",
                "the files hold whole numbers, so a fraction would become 0. Scale the weights up",
            )


def _check_dataset(config: Config) -> None:
    """Refuse the keys that do not go with the mode, the training objective or each other."""
    mode, dataset = config.setup.mode, config.dataset
    objective = dataset.training_objective
    if objective and mode not in ("pretraining", "custom"):
        raise config.error(
            "dataset.training_objective", "this is for `mode: pretraining`. Remove it"
        )
    if objective == "fim":
        for key in ("fim_rate", "spm_rate", *FIM_TOKEN_KEYS):
            if getattr(dataset, key) is None:
                raise config.error(f"dataset.{key}", "fim needs this key. Add it")
    if mode != "custom":
        is_other_mode = mode not in ("pretraining", "finetuning")
        if dataset.use_vsl and (
            is_other_mode or dataset.is_multimodal or objective in ("fim", "bert_pretraining")
        ):
            raise config.error(
                "dataset.use_vsl",
                "this is for causal or masked pretraining and for fine-tuning, on text. Remove it",
            )
        if dataset.is_multimodal and (is_other_mode or objective or dataset.split_text_to_tokenize):
            raise config.error(
                "dataset.is_multimodal",
                "images go with plain pretraining and fine-tuning only. Remove one of the keys",
            )
    if dataset.split_text_to_tokenize and objective == "bert_pretraining":
        raise config.error(
            "dataset.split_text_to_tokenize",
            "this does not go with bert_pretraining. Remove it: long texts are safe without",
        )
    needs_whole_rows = mode == "pretraining" and (dataset.use_vsl or objective == "fim")
    if config.processing.short_seq_prob and needs_whole_rows:
        raise config.error(
            "processing.short_seq_prob",
            "this would cut whole rows of use_vsl or fim apart. Set it to 0",
        )
    if mode == "finetuning" and dataset.truncate_to_msl is True:
        raise config.error(
            "dataset.truncate_to_msl",
            "in fine-tuning this holds prompt_truncation_mode and max_turn_length. Give those",
        )
