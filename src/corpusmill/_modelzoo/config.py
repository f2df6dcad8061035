"""Reading a ModelZoo configuration, and refusing what it cannot mean."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import expectation, read_yaml, suggestion
from corpusmill._modelzoo.keys import INERT, Dataset, Processing, Setup

S = TypeVar("S", bound=Struct)

_CLUSTER = (
    "corpusmill submits no SLURM jobs. Remove the key to use all the cores of this machine. For a "
    "cluster, also start Ray on its nodes and give --ray auto"
)
_IDS = (
    "it always crashes in ModelZoo. For records that hold token ids, use `corpusmill prepare "
    "--ids-key`, then `corpusmill export --format hdf5`"
)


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
