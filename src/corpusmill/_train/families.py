"""All that differs between model families, a class for each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from corpusmill._base.errors import CorpusmillError
from corpusmill._rows.collating import additive_mask, same_piece
from corpusmill._rows.settings import ObjectiveName, Packing
from corpusmill._train.sizes import Size

Batch = dict[str, Tensor]


class Block(NamedTuple):
    """Attention or a feed-forward network, as tensor parallelism needs to know it."""

    entry: Any  # the module whose input feeds all of `first`
    first: list[Any]  # the layers that read that input
    last: Any  # the layer that gives the block's output
    fused: int = 1  # how many matrices lie side by side in each of `first`
    dropout: float = 0  # between `first` and `last`


class Family:
    """Any other architecture. Nothing is assumed of it, so each row holds one document."""

    name = model_type = ""
    objective: ObjectiveName = "causal"
    packing: Packing = "none"
    keeps_apart = False  # whether documents packed in a row are hidden from one another
    tokenizer_kind = "bpe"
    lr_factor = 1.0
    splits = False  # whether it has `blocks`

    def shape(self, size: Size) -> dict[str, Any]:
        return {
            "num_hidden_layers": size.layers,
            "hidden_size": size.width,
            "num_attention_heads": size.heads,
            "intermediate_size": 4 * size.width,
        }

    def seq_len(self, size: Size) -> int:
        return size.seq_len if self.objective == "causal" else min(size.seq_len, 512)

    def first_position(self, config: Any) -> int:
        return 0

    def positions_needed(self, config: Any, seq_len: int) -> int:
        return self.first_position(config) + seq_len

    def check(self, config: Any, seq_len: int) -> None:
        """Refuse what would go wrong silently."""

    def gap(self, config: Any) -> int:
        return 0

    def inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        return {name: batch[name] for name in ("input_ids", "attention_mask")}

    def fixed_inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        """The same, for a device on which the model must not look at values to choose its way."""
        return self.inputs(batch, config)

    def blocks(self, model: Any, ranks: int) -> Iterator[Block]:
        """And tell the model what it must know to compute with a share of its heads."""
        return iter(())

    def head(self, model: Any) -> Callable[[Tensor], Tensor] | None:
        """What lies between the last layer and the output matrix. None: use the model's logits."""
        return None

    def adapt(self, model: Any) -> None:
        """Make a model ready for training."""

    def finish(self, model: Any, began_as: str | None) -> None:
        """Make a model ready for use. `began_as` is the type of the one that --init named."""


class OtherMasked(Family):
    objective = "mlm"
    tokenizer_kind = "wordpiece"
    lr_factor = 0.5

    def positions_needed(self, config: Any, seq_len: int) -> int:
        # RoBERTa's many relatives count from the pad id + 1.
        return seq_len + max(2, min(getattr(config, "pad_token_id", 0) or 0, 8) + 1)


class Gpt2(Family):
    name = model_type = "gpt2"
    packing = "concat"
    keeps_apart = splits = True

    def shape(self, size: Size) -> dict[str, Any]:
        return {
            "n_layer": size.layers,
            "n_embd": size.width,
            "n_head": size.heads,
            "activation_function": "gelu_pytorch_tanh",  # GPT-2's own function, in one kernel
        }

    def inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        # The model finds the pieces from the positions, but only with no mask and no cache.
        return {name: batch[name] for name in ("input_ids", "position_ids")} | {"use_cache": False}

    def fixed_inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        mask = additive_mask(same_piece(batch["position_ids"]).tril())
        return self.inputs(batch, config) | {"attention_mask": mask}

    def blocks(self, model: Any, ranks: int) -> Iterator[Block]:
        for layer in model.transformer.h:
            attention, mlp = layer.attn, layer.mlp
            attention.split_size //= ranks
            yield Block(attention, [attention.c_attn], attention.c_proj, 3, model.config.attn_pdrop)
            yield Block(mlp, [mlp.c_fc], mlp.c_proj)

    def head(self, model: Any) -> Callable[[Tensor], Tensor]:
        return torch.nn.Identity()


class Llama(Gpt2):
    name = model_type = "llama"

    def shape(self, size: Size) -> dict[str, Any]:
        return Family.shape(self, size) | {
            "num_key_value_heads": size.heads,
            "intermediate_size": -(-size.width * 8 // 3 // 64) * 64,
            "tie_word_embeddings": True,
        }

    def blocks(self, model: Any, ranks: int) -> Iterator[Block]:
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            first = [attention.q_proj, attention.k_proj, attention.v_proj]
            yield Block(attention, first, attention.o_proj, dropout=model.config.attention_dropout)
            yield Block(mlp, [mlp.gate_proj, mlp.up_proj], mlp.down_proj)


class Bert(Family):
    name = model_type = "bert"
    objective = "mlm"
    packing: Packing = "concat"
    keeps_apart = splits = True
    tokenizer_kind = "wordpiece"
    lr_factor = 0.5

    def inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        return {
            "input_ids": batch["input_ids"],
            "position_ids": batch["position_ids"] + self.first_position(config),
            "attention_mask": additive_mask(same_piece(batch["position_ids"])),
        }

    def blocks(self, model: Any, ranks: int) -> Iterator[Block]:
        dropout = model.config.attention_probs_dropout_prob
        for layer in model.base_model.encoder.layer:
            attention, last = layer.attention.self, layer.attention.output.dense
            yield Block(
                attention, [attention.query, attention.key, attention.value], last, 1, dropout
            )
            yield Block(layer.intermediate, [layer.intermediate.dense], layer.output.dense)

    def head(self, model: Any) -> Callable[[Tensor], Tensor]:
        transform: Callable[[Tensor], Tensor] = model.cls.predictions.transform
        return transform


class Roberta(Bert):
    name = model_type = "roberta"
    tokenizer_kind = "bpe"

    def shape(self, size: Size) -> dict[str, Any]:
        return super().shape(size) | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}

    def first_position(self, config: Any) -> int:
        return int(config.pad_token_id) + 1

    def head(self, model: Any) -> Callable[[Tensor], Tensor]:
        head = model.lm_head
        return torch.nn.Sequential(head.dense, torch.nn.GELU(), head.layer_norm)


class XlmRoberta(Roberta):
    name, model_type = "", "xlm-roberta"


class ModernBert(Family):
    name = model_type = "modernbert"
    objective = "mlm"
    packing = "concat"
    keeps_apart = True

    def shape(self, size: Size) -> dict[str, Any]:
        return super().shape(size) | {"intermediate_size": 2 * size.width}

    def inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        same = same_piece(batch["position_ids"])
        steps = torch.arange(same.shape[1], device=same.device)
        near = (steps[:, None] - steps).abs() <= config.local_attention // 2
        masks = {
            "full_attention": additive_mask(same),
            "sliding_attention": additive_mask(same & near),
        }
        return {name: batch[name] for name in ("input_ids", "position_ids")} | {
            "attention_mask": masks
        }

    def head(self, model: Any) -> Callable[[Tensor], Tensor]:
        head: Callable[[Tensor], Tensor] = model.head
        return head


class Longformer(Roberta):
    name = model_type = "longformer"
    packing = "best-fit"
    splits = False
    _WINDOWS: ClassVar = {"tiny": 64, "small": 256}

    def sparsity(self, size: Size) -> dict[str, Any]:
        return {"attention_window": self._WINDOWS.get(size.name, 512)}

    def shape(self, size: Size) -> dict[str, Any]:
        return super().shape(size) | self.sparsity(size)

    def seq_len(self, size: Size) -> int:
        return size.long_seq_len

    def gap(self, config: Any) -> int:
        """Attention reaches half a window, so that much padding keeps documents apart."""
        return int(np.max(config.attention_window)) // 2

    def inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        mask = batch["attention_mask"]
        positions = batch["position_ids"] + config.pad_token_id + mask
        return {"input_ids": batch["input_ids"], "attention_mask": mask, "position_ids": positions}

    def _twins(self, model: Any) -> Iterator[tuple[Any, Any]]:
        for layer in model.longformer.encoder.layer:
            for name in ("query", "key", "value"):
                attention = layer.attention.self
                yield getattr(attention, name), getattr(attention, f"{name}_global")

    def adapt(self, model: Any) -> None:
        for _, twin in self._twins(model):
            twin.requires_grad_(False)

    def finish(self, model: Any, began_as: str | None) -> None:
        """Pretraining has no global token, so global attention starts from what local learnt."""
        if began_as != self.model_type:
            for local, twin in self._twins(model):
                twin.load_state_dict(local.state_dict())


class BigBird(Bert):
    name, model_type = "bigbird", "big_bird"
    packing = "none"
    splits = False
    keeps_apart = False  # its global and random blocks reach across any border
    tokenizer_kind = "bpe"
    _BLOCKS: ClassVar = {"tiny": 16, "small": 64}

    def sparsity(self, size: Size) -> dict[str, Any]:
        block = self._BLOCKS.get(size.name, 64)
        return {"attention_type": "block_sparse", "block_size": block, "num_random_blocks": 3}

    def shape(self, size: Size) -> dict[str, Any]:
        return super().shape(size) | self.sparsity(size) | {"hidden_act": "gelu"}

    def seq_len(self, size: Size) -> int:
        return size.long_seq_len

    def positions_needed(self, config: Any, seq_len: int) -> int:
        return int(-(-seq_len // config.block_size) * config.block_size)

    def check(self, config: Any, seq_len: int) -> None:
        dense = (5 + 2 * config.num_random_blocks) * config.block_size
        if config.attention_type == "block_sparse" and seq_len <= dense:
            raise CorpusmillError(
                f"--seq-len {seq_len} is too short for this BigBird: up to {dense} tokens it "
                f"turns to full attention for good. Give at least {dense + config.block_size}, "
                "or use --model bert."
            )

    def inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        return {name: batch[name] for name in ("input_ids", "attention_mask", "position_ids")}

    def adapt(self, model: Any) -> None:
        if model.bert.pooler is not None:
            model.bert.pooler.requires_grad_(False)
        for layer in model.bert.encoder.layer:
            attention = layer.attention.self
            attention.forward = _contained(attention.forward)


def _contained(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Sparse attention crashes under autocast, and reseeds NumPy's global generator."""

    def contained(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        with _numpy_state_kept(), torch.autocast(hidden.device.type, enabled=False):
            return forward(hidden.float(), *args, **kwargs)

    return contained


@contextmanager
def _numpy_state_kept() -> Iterator[None]:
    state = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(state)


_KNOWN = (Gpt2(), Llama(), Bert(), Roberta(), ModernBert(), Longformer(), BigBird(), XlmRoberta())
FAMILIES = {family.name: family for family in _KNOWN if family.name}


def family_of(config: Any) -> Family:
    from transformers.models.auto import modeling_auto

    kind = config.model_type
    is_causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if getattr(config, "is_encoder_decoder", False) or not (is_causal or is_masked):
        raise CorpusmillError(
            f"The model type {kind} is neither a causal nor a masked language model. "
            f"Use one of those, such as {', '.join(FAMILIES)}."
        )
    if is_masked and is_causal and getattr(config, "is_decoder", False):
        return Family()
    known = next((family for family in _KNOWN if family.model_type == kind), None)
    return known or (OtherMasked() if is_masked else Family())
