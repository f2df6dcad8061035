"""corpusmill: from raw text to a pretrained transformer, on the machine you have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from corpusmill._api import (
    cerebras,
    chat,
    curate,
    doctor,
    eval,
    explain,
    export,
    finetune,
    mix,
    open,
    prepare,
    pretrain,
    publish,
    sample,
    search,
    show,
    train,
    train_tokenizer,
    view,
)
from corpusmill._base.errors import CorpusmillError

if TYPE_CHECKING:
    from corpusmill._corpus import Corpus, Rows
    from corpusmill._integrations.sagemaker.job import sagemaker

__version__ = "0.1.0"
__all__ = [
    "Corpus",
    "CorpusmillError",
    "Rows",
    "cerebras",
    "chat",
    "curate",
    "doctor",
    "eval",
    "explain",
    "export",
    "finetune",
    "mix",
    "open",
    "prepare",
    "pretrain",
    "publish",
    "sagemaker",
    "sample",
    "search",
    "show",
    "train",
    "train_tokenizer",
    "view",
]

_LAZY = {
    "Corpus": "corpusmill._corpus",
    "Rows": "corpusmill._corpus",
    "sagemaker": "corpusmill._integrations.sagemaker.job",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'corpusmill' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
