"""The files by which sentence-transformers knows a model's pooling and prompts.

They are written in the layout of its version 2, which every later version and most servers read.
"""

import os
from pathlib import Path
from typing import Any, get_args

import msgspec
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.files import read_bytes, write_json
from corpusmill._run.recipe import Embedding, Pooling

_MODULES, _ENCODER, _MODEL = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_FOLDERS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


class _Module(msgspec.Struct):
    path: str
    type: str


class _Encoder(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False


class _Model(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


def is_embedder(path: str) -> bool:
    return _read(path, _MODULES, list[_Module]) is not None


def read_embedding(path: str) -> tuple[Embedding, int | None] | None:
    """Return how a folder or Hub model makes its vectors, and its longest text, if it says."""
    modules = _read(path, _MODULES, list[_Module])
    if modules is None:
        return None
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if kinds not in (list(_FOLDERS)[:2], list(_FOLDERS)) or modules[0].path:
        raise _unsupported(path, f"the modules {', '.join(kinds)}")
    pooling = _read(path, f"{modules[1].path}/config.json", dict[str, Any])
    if pooling is None:
        raise CorpusmillError(f"{path} lacks {modules[1].path}/config.json. Copy the whole folder.")
    modes = pooling.get("pooling_mode") or [x for k, x in _POOLING_FLAGS.items() if pooling.get(k)]
    mode: Any = (" and ".join(modes) if isinstance(modes, list) else modes) or "mean"
    if mode not in get_args(Pooling):
        raise _unsupported(path, f"the pooling {mode}")
    encoder = _read(path, _ENCODER, _Encoder) or _Encoder()
    model = _read(path, _MODEL, _Model) or _Model()
    embedding = Embedding(
        pooling=mode,
        pools_prompt=bool(pooling.get("include_prompt", True)),
        normalizes="Normalize" in kinds,
        lowercases=encoder.do_lower_case,
        prompts={name: text for name, text in model.prompts.items() if text},
        default_prompt=model.default_prompt_name,
    )
    tokenizer = {} if encoder.max_seq_length else _read(path, "tokenizer_config.json", dict)
    return embedding, encoder.max_seq_length or (tokenizer or {}).get("model_max_length")


def _unsupported(path: str, what: str) -> CorpusmillError:
    return CorpusmillError(
        f"{path} has {what}. corpusmill takes a transformer with mean, cls, lasttoken or max "
        "pooling, and no layer after that. Name another model."
    )


def _read(path: str, name: str, kind: Any) -> Any:
    try:
        file = os.path.join(path, name) if os.path.isdir(path) else hf_hub_download(path, name)
        return msgspec.json.decode(read_bytes(Path(file)), type=kind)
    except (FileNotFoundError, EntryNotFoundError):
        return None
    except Exception as error:  # The Hub's errors share no base class.
        raise CorpusmillError(
            f"{name} of {path} cannot be read ({first_line(error)}). Mend it, or fetch it again."
        ) from None


def write_embedding(folder: Path, embedding: Embedding, width: int, max_length: int) -> None:
    kinds = list(_FOLDERS)[: 3 if embedding.normalizes else 2]
    modules = [
        {"idx": n, "name": str(n), "path": _FOLDERS[x], "type": f"sentence_transformers.models.{x}"}
        for n, x in enumerate(kinds)
    ]
    pooling = {flag: mode == embedding.pooling for flag, mode in _POOLING_FLAGS.items()}
    write_json(folder / _MODULES, modules)
    write_json(
        folder / _FOLDERS["Pooling"] / "config.json",
        {"word_embedding_dimension": width, **pooling, "include_prompt": embedding.pools_prompt},
    )
    write_json(folder / _ENCODER, _Encoder(max_length, embedding.lowercases))
    # `encode_query` and `encode_document` take only these two names, and not "passage".
    used = {"query": embedding.query_prompt, "document": embedding.passage_prompt}
    prompts = embedding.prompts | {name: text for name, text in used.items() if text}
    model = {"prompts": prompts, "default_prompt_name": embedding.default_prompt}
    write_json(folder / _MODEL, model | {"similarity_fn_name": "cosine"})
