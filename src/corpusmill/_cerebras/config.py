"""The keys of a ModelZoo configuration with their defaults, and reading a file of them."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import expectation, read_yaml, suggestion

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Chance = Annotated[float, Meta(ge=0, le=1)]
Size = Annotated[float, Meta(gt=0)]
Integers = Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"]
S = TypeVar("S", bound=Struct)

_CLUSTER = (
    "corpusmill submits no SLURM jobs. Remove the key to use all the cores of this machine. For a "
    "cluster, also start Ray on its nodes and give --ray auto"
)
_IDS = (
    "it always crashes in ModelZoo. For records that hold token ids, use `corpusmill prepare "
    "--ids-key`, then `corpusmill export --format hdf5`"
)


class Setup(Struct, kw_only=True):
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
    num_nodes: Count = 1
    rank: Natural = 0
    slurm: Any = None


class Processing(Struct, kw_only=True):
    huggingface_tokenizer: str | None = None
    custom_tokenizer: str | None = None
    tokenizer_params: dict[str, Any] = {}
    eos_id: Natural | None = None
    pad_id: Natural | None = None
    max_seq_length: Annotated[int, Meta(ge=2, le=1 << 24)] = 2048
    min_sequence_len: Natural = 10
    read_hook: str
    read_hook_kwargs: dict[str, Any]
    use_ftfy: bool = True
    ftfy_normalizer: Literal["NFC", "NFKC", "NFD", "NFKD"] = "NFC"
    wikitext_detokenize: bool = False
    short_seq_prob: Chance = 0.0
    seed: int = 0
    inverted_mask: bool = False
    input_ids_dtype: Integers = "int32"
    input_mask_dtype: Integers = "int32"
    semantic_loss_weight: dict[str, float | bool] = {}
    semantic_drop_mask: dict[str, bool] = {}
    semantic_attention_mask: dict[str, bool] = {}
    end_of_turn_token: str | None = None
    read_chunk_size: Size = 1024
    write_chunk_size: Size = 1024
    write_in_batch: bool = False
    shuffle: bool = False
    shuffle_seed: int = 0
    split_seed: int = 0
    resume_from_checkpoint: bool = False
    token_limit: Count | None = None
    fraction_of_RAM_alloted: Annotated[float, Meta(gt=0, le=1)] | None = None
    UNSAFE_skip_jsonl_decoding_errors: bool = False


class Truncation(Struct):
    prompt_truncation_mode: Literal["keep_start", "keep_end"] = "keep_end"
    max_turn_length: Natural | None = None


class Dataset(Struct, kw_only=True):
    training_objective: Literal["mlm", "fim", "bert_pretraining"] | None = None
    pack_sequences: bool | None = None
    use_vsl: bool = False
    fold_long_doc: bool = True
    position_ids_dtype: Integers = "int32"
    split_text_to_tokenize: bool = False
    chunk_len_to_split: Count = 2000
    remove_bos_in_chunks: bool = False
    mlm_fraction: Chance = 0.15
    mlm_with_gather: bool = False
    ignore_index: int = -100
    excluded_tokens: tuple[str, ...] = ("<cls>", "<pad>", "<eos>", "<unk>", "<null_1>", "<mask>")
    fim_rate: Chance | None = None
    spm_rate: Chance | None = None
    fim_prefix_tok: str | None = None
    fim_middle_tok: str | None = None
    fim_suffix_tok: str | None = None
    sep_token: str | UnsetType | None = UNSET
    chat_template: str | None = None
    truncate_to_msl: bool | dict[str, Any] = False
    max_prompt_length: Count = 512
    response_delimiter: str = "<response>"
    is_multimodal: bool = False
    max_num_img: Count = 1
    num_patches: Count = 1
    image_token: str = "<special_image_token>"
    register_special_image_token: bool = True
    use_single_image_token: bool = False


# They stand in ModelZoo's own example files, from earlier releases, and it ignores them.
INERT = {"assistant_role", "user_role", "tokenizer_type", "system_prompt_style"}
INERT |= {"write_remainder", "max_chunk_size", "display_pbar"}
_SECTIONS: dict[str, type[Struct]] = {"setup": Setup, "processing": Processing, "dataset": Dataset}


@dataclass
class Config:
    path: str
    given: dict[str, dict[str, Any]]
    setup: Setup
    processing: Processing
    dataset: Dataset
    ignored: set[str]

    def error(self, key: str, message: str) -> CorpusmillError:
        return _error(self.path, key, message)

    def section(self, kind: type[S], values: Any, where: str) -> S:
        return _section(self.path, kind, values, where, is_open=False)


def _error(path: str, key: str, message: str) -> CorpusmillError:
    return CorpusmillError(f"{path}, {key}: {message}{'' if message.endswith('?') else '.'}")


def _section(path: str, kind: type[S], values: Any, where: str, is_open: bool) -> S:
    """An open section may hold keys of the user's own."""
    if not isinstance(values, dict):
        raise _error(path, where, "this must hold keys with their values. Check the indentation")
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    found = {}
    for name, value in values.items():
        if name not in fields:
            if not is_open and name not in INERT:
                raise _error(path, f"{where}.{name}", _unknown(str(name), list(fields)))
        elif value is not None or name in ("sep_token", "ftfy_normalizer"):
            if isinstance(value, str) and name == "token_limit":  # YAML reads 1e9 as a string
                value = value.replace("_", "")
            try:
                found[name] = msgspec.convert(value, fields[name].type, strict=False)
            except msgspec.ValidationError as error:
                why = expectation(fields[name].type, error)
                raise _error(path, f"{where}.{name}", f"it cannot be {value!r}. {why}") from None
    for name, field in fields.items():
        if field.required and name not in found:
            raise _error(path, f"{where}.{name}", "this key is needed. Add it")
    return kind(**found)


def _unknown(name: str, beside: list[str]) -> str:
    homes = {key: section for section, kind in _SECTIONS.items() for key in kind.__struct_fields__}
    if name in homes:
        return f"this key belongs under {homes[name]}. Move it there"
    hint = suggestion(name, beside) or suggestion(name, homes)
    return f"there is no such key.{hint or ' Remove it'}"


def read_config(path: str) -> Config:
    given = read_yaml(Path(path).expanduser())
    for name in given.keys() - _SECTIONS.keys():
        hint = suggestion(str(name), _SECTIONS) or " The sections are setup, processing and dataset"
        raise _error(path, str(name), f"there is no such section.{hint}")
    given = {name: given.get(name) or {} for name in _SECTIONS}
    setup = _section(path, Setup, given["setup"], "setup", False)
    is_open = setup.mode == "custom"  # a token generator reads what it likes
    processing = _section(path, Processing, given["processing"], "processing", is_open)
    dataset = _section(path, Dataset, given["dataset"], "dataset", is_open)
    ignored = {f"{name}.{key}" for name, keys in given.items() for key in INERT & keys.keys()}
    config = Config(path, copy.deepcopy(given), setup, processing, dataset, ignored)
    for key, is_wrong, message in _refusals(setup, processing, dataset):
        if is_wrong:
            raise config.error(key, message)
    return config


def _refusals(setup: Setup, processing: Processing, data: Dataset) -> list[tuple[str, object, str]]:
    objective, is_pretraining = data.training_objective, setup.mode == "pretraining"
    is_own = setup.mode == "custom"
    fim = ("fim_rate", "spm_rate", "fim_prefix_tok", "fim_middle_tok", "fim_suffix_tok")
    fractional = [name for name, w in processing.semantic_loss_weight.items() if w % 1]
    return [
        ("setup.slurm", setup.slurm, _CLUSTER),
        ("setup.num_nodes", setup.num_nodes > 1 or setup.rank, _CLUSTER),
        ("setup.mode", setup.mode == "nlg", f"nlg is not supported: {_IDS}"),
        (
            "processing.read_hook",
            processing.read_hook.endswith("nlg_read_hook"),
            f"nlg is not supported: {_IDS}",
        ),
        (
            "setup.token_generator",
            is_own != bool(setup.token_generator),
            "this key and `mode: custom` go together. Give both or neither",
        ),
        (
            "processing.huggingface_tokenizer",
            bool(processing.huggingface_tokenizer) == bool(processing.custom_tokenizer),
            "give either this or custom_tokenizer",
        ),
        (
            f"processing.semantic_loss_weight.{next(iter(fractional), '')}",
            fractional,
            "the files hold whole numbers, so a fraction would become 0. Scale the weights up",
        ),
        (
            "dataset.training_objective",
            objective and not is_pretraining and not is_own,
            "this is for `mode: pretraining`. Remove it",
        ),
        *(
            (
                f"dataset.{key}",
                objective == "fim" and getattr(data, key) is None,
                "fim needs this key. Add it",
            )
            for key in fim
        ),
        (
            "dataset.use_vsl",
            data.use_vsl
            and not is_own
            and (
                objective in ("fim", "bert_pretraining")
                or data.is_multimodal
                or setup.mode not in ("pretraining", "finetuning")
            ),
            "this is for causal or masked pretraining and for fine-tuning, on text. Remove it",
        ),
        (
            "dataset.is_multimodal",
            data.is_multimodal
            and not is_own
            and (
                objective
                or data.split_text_to_tokenize
                or setup.mode not in ("pretraining", "finetuning")
            ),
            "images go with plain pretraining and fine-tuning only. Remove one of the keys",
        ),
        (
            "dataset.split_text_to_tokenize",
            data.split_text_to_tokenize and objective == "bert_pretraining",
            "this does not go with bert_pretraining. Remove it: long texts are safe without",
        ),
        (
            "processing.short_seq_prob",
            processing.short_seq_prob and is_pretraining and (data.use_vsl or objective == "fim"),
            "this would cut whole rows of use_vsl or fim apart. Set it to 0",
        ),
        (
            "dataset.truncate_to_msl",
            setup.mode == "finetuning" and data.truncate_to_msl is True,
            "in fine-tuning this holds prompt_truncation_mode and max_turn_length. Give those",
        ),
    ]
