"""The heads that a model can be built with, and the `transformers` class that has each."""

from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from corpusmill._model.families import Batch, family_of

Head = Literal["language", "classify", "tag", "none"]

_AUTO_CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
    "none": "AutoModel",
}
_PIPELINES = {
    "classify": "text-classification",
    "tag": "token-classification",
    "none": "sentence-similarity",
}


def auto_class(config: Any, head: Head = "language") -> Any:
    if head != "language":
        return getattr(transformers, _AUTO_CLASSES[head])
    if family_of(config).is_masked:
        return transformers.AutoModelForMaskedLM
    return transformers.AutoModelForCausalLM


def has_head(config: Any, head: Head) -> bool:
    """Tell whether `transformers` has a classifier, or a tagger, of this architecture."""
    from transformers.models.auto import modeling_auto

    if head == "tag":
        return config.model_type in modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES
    return config.model_type in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES


def pipeline_task(config: Any, head: Head) -> str:
    """Return the Hub's name for the job of such a model, which is mostly that of a pipeline."""
    if head != "language":
        return _PIPELINES[head]
    return "fill-mask" if family_of(config).is_masked else "text-generation"


def last_layer(model: Any) -> Any:
    """Return the linear layer that gives a classifier's outputs. A causal model's has no bias."""
    return [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]


@torch.no_grad()
def rescale_output(model: Any, scale: float, shift: float) -> None:
    layer = last_layer(model)
    layer.weight.mul_(scale)
    if layer.bias is not None:
        layer.bias.mul_(scale).add_(shift)


def label_logits(model: Any, batch: Batch) -> Tensor:
    """Run a classifier or tagger on rows that are padded at their ends."""
    inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
    family = family_of(model.config)
    family.fit_attention(model, batch["input_ids"].shape[1])
    logits: Tensor = model(**inputs, **({} if family.is_masked else {"use_cache": False})).logits
    return logits.float()
