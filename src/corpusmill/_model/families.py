"""Everything that differs between model families, with a class for each.

The models themselves are those of `transformers`. A family says how to configure one, how to call
it so that the documents packed into a row cannot see each other, and where its matrices are.

No other code asks which family it has. To add one, write a class here and list it in `FAMILIES`.
If it has attention of its own, write that in `kernels`, and override the methods under "Attention".
"""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from corpusmill._base.errors import CorpusmillError
from corpusmill._model.kernels import long_rows
from corpusmill._model.kernels.attention import (
    BLOCKWISE,
    EFFICIENT,
    FLASH,
    PIECEWISE,
    Attention,
    Pieces,
)
from corpusmill._model.llama_like import is_llama_like
from corpusmill._model.sizes import Size
from corpusmill._rows.collating import additive_mask, same_piece
from corpusmill._rows.settings import ObjectiveName, Packing

Batch = dict[str, Tensor]

# Unless it is told, a pipeline writes 256 tokens, even past the last position.
_SHORT_CONTEXT = 512


class Sublayer(NamedTuple):
    """An attention or feed-forward module, as tensor parallelism needs to know it."""

    module: Any  # Its input feeds all the input projections.
    input_projections: list[Any]
    output_projection: Any
    fused: int = 1  # Each input projection holds this many matrices side by side.
    dropout: float = 0  # It is applied between the input and the output projections.


class Family:
    """The base class, which also serves any causal architecture that has no class of its own.

    Nothing is assumed of such a model, so each of its rows holds one document.
    """

    name = ""  # `--model` takes this name.
    model_type = ""  # `transformers` uses this one.
    is_masked = False
    is_rotary = False  # It has no position table.
    packing: Packing = "none"
    keeps_documents_apart = False
    tokenizer_kind = "bpe"
    lr_factor = 1.0
    has_known_layers = False  # The fast kernels and fsdp need this.
    has_tensor_parallel = False  # A family that sets this implements `shard_sublayers`.
    can_add_positions = False  # Trained weights can be given longer rows than they have seen.
    can_add_pooling_layer = False  # Its classifier reads the first token; see `pooling`.
    has_bert_layers = False  # A layer's `attention.output` takes the attended and the residual.
    has_long_rows = False  # It is made for them, and a trained BERT can grow into it.
    takes_token_types = True  # Its tokenizer gives them, if its configuration has several.
    has_two_separators = False  # They stand between the two texts of a pair.
    stock_attention_is_fp32 = False  # It is so whatever the precision.
    gguf_activations: tuple[str, ...] = ()  # A family that has any implements `gguf_values`.
    # Parts of its weights' names are replaced so, to give those of RoBERTa, with which it shares.
    common_names: ClassVar[dict[str, str]] = {}

    @property
    def is_generic(self) -> bool:
        """Whether the architecture has no class of its own here."""
        return not self.model_type

    @property
    def default_objective(self) -> ObjectiveName:
        return "mlm" if self.is_masked else "causal"

    # The configuration

    def config_for(self, size: Size) -> dict[str, Any]:
        """Return the configuration's values for a size."""
        return {
            "num_hidden_layers": size.layers,
            "hidden_size": size.width,
            "num_attention_heads": size.heads,
            "intermediate_size": 4 * size.width,
        }

    def config_grown_from(self, source: Any, size: Size) -> dict[str, Any] | None:
        """Return the values for a model that has the layers of another family's, if it can."""
        return None

    def config_as_bert(self, config: Any) -> dict[str, Any] | None:
        """Return the values of a BERT that could hold a model's weights, if one could."""
        return None

    def default_seq_len(self, size: Size) -> int:
        return min(size.seq_len, 512) if self.is_masked else size.seq_len

    def first_position(self, config: Any) -> int:
        """Return the position id of a text's first token."""
        return 0

    def positions_needed(self, config: Any, seq_len: int) -> int:
        """Return how many position embeddings a row of this length needs."""
        return self.first_position(config) + seq_len

    def check(self, config: Any, seq_len: int) -> None:
        """Refuse a row length at which training would go wrong silently."""

    # The forward pass

    def gap(self, config: Any) -> int:
        """Return how much padding must lie between two pieces of a row."""
        return 0

    def position_ids(self, batch: Batch, config: Any) -> Tensor:
        """Return the rows' positions as the model counts them."""
        return batch["position_ids"] + self.first_position(config)

    def inputs(
        self, batch: Batch, config: Any, dtype: torch.dtype = torch.float32
    ) -> dict[str, Any]:
        """Return the keyword arguments of the model's forward pass. `dtype` is its weights'."""
        return {name: batch[name] for name in ("input_ids", "attention_mask")}

    def static_inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        """Do as `inputs` does, for a compiled model, which must not branch on a tensor's values."""
        return self.inputs(batch, config)

    def head_transform(self, model: Any) -> Callable[[Tensor], Tensor] | None:
        """Return what lies between the last layer and the output matrix, if that is known."""
        return None

    def logit_cap(self, config: Any) -> float | None:
        """Gemma 2 squeezes its logits into a range, as cap * tanh(logit / cap)."""
        return getattr(config, "final_logit_softcapping", None)

    def returns_router_loss(self, config: Any) -> bool:
        """Llama 4's configuration has a weight for that loss, which its class never computes."""
        return bool(config.get_text_config().model_type != "llama4_text")

    def shard_sublayers(self, model: Any, world_size: int) -> Iterator[Sublayer]:
        """Yield the sublayers, having set up each to compute with one rank's share of the heads."""
        return iter(())

    # Attention

    def attention_kernels(self, config: Any) -> tuple[str, ...]:
        """Name the kernels that can compute its attention, on some device."""
        return FLASH, EFFICIENT, PIECEWISE

    def own_attention(self, model: Any) -> list[tuple[nn.Module, Callable[..., Any]]]:
        """List the modules that get another `forward` under an attention kernel, each with that.

        With none, the kernel is called through `transformers`' own interface for attention.
        """
        return []

    def hidden_states(self, model: Any, inputs: Batch, attend: Attention, pieces: Pieces) -> Tensor:
        """Run the model below its head, with an attention kernel."""
        no_cache = {} if self.is_masked else {"use_cache": False}
        output = model.base_model(**inputs, **no_cache, attend=attend, pieces=pieces)
        hidden: Tensor = output.last_hidden_state
        return hidden

    def shortest_row(self, config: Any) -> int:
        """Return the least length at which the model attends as it does in longer rows."""
        return 0

    def keys_per_query(self, config: Any, keys: float) -> float:
        """Return how many of so many keys a query sees, on average over the layers."""
        names = ("attention_window", "local_attention", "sliding_window")
        window = next(filter(None, (getattr(config, name, None) for name in names)), keys)
        near = min(keys, float(np.mean(window)))
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
        return sum(near if "sliding" in kind else keys for kind in kinds) / len(kinds)

    def stock_attention_bytes(self, config: Any, seq_len: int) -> int:
        """Return what a row needs without a kernel, beyond what is saved for the backward pass."""
        return 0

    def fit_attention(self, model: Any, length: int) -> None:
        """Get ready for rows of this length with one text each, which may be very short."""

    # Before and after training

    def prepare_for_training(self, model: Any) -> None:
        """Change a model that has just been built, in ways that its saved form does not show."""

    def prepare_for_task(self, model: Any) -> None:
        """Do the same for a classifier or a tagger."""

    def prepare_for_saving(self, model: Any, init_type: str | None) -> None:
        """Make a trained model ready for use. `init_type` is the model type of --init."""

    def task_config(self) -> dict[str, Any]:
        """Return the values that change in the configuration of a classifier or tagger."""
        return {}

    def gguf_values(self, config: Any) -> dict[str, Any]:
        """Return what llama.cpp must know beyond the usual sizes, by `GGUFWriter`'s names."""
        return {}


class GenericMasked(Family):
    """Any masked architecture that has no class of its own."""

    is_masked = True
    tokenizer_kind = "wordpiece"
    lr_factor = 0.5

    def positions_needed(self, config: Any, seq_len: int) -> int:
        """RoBERTa's many relatives count from a padding position, which their table then has."""
        roomy = copy.deepcopy(config)  # The table may be too short yet for this pad id.
        roomy.max_position_embeddings = seq_len + (getattr(config, "pad_token_id", 0) or 0) + 2
        try:
            with torch.device("meta"):
                model = AutoModelForMaskedLM.from_config(roomy)  # type: ignore[no-untyped-call]
        except Exception:  # Building it in earnest will say what is wrong with the configuration.
            return seq_len
        tables = (m for name, m in model.named_modules() if name.endswith("position_embeddings"))
        padding_position = getattr(next(tables, None), "padding_idx", None)
        return seq_len if padding_position is None else seq_len + int(padding_position) + 1


class Decoder(Family):
    """What the causal families share."""

    packing: Packing = "concat"
    keeps_documents_apart = has_known_layers = has_tensor_parallel = True

    def inputs(
        self, batch: Batch, config: Any, dtype: torch.dtype = torch.float32
    ) -> dict[str, Any]:
        # The model finds the pieces from the positions, but only with no mask and no cache.
        return {name: batch[name] for name in ("input_ids", "position_ids")} | {"use_cache": False}

    def static_inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        mask = additive_mask(same_piece(batch["position_ids"]).tril())
        return self.inputs(batch, config) | {"attention_mask": mask}

    def head_transform(self, model: Any) -> Callable[[Tensor], Tensor]:
        return nn.Identity()


class Gpt2(Decoder):
    """GPT-2: causal, with learned positions."""

    name = model_type = "gpt2"
    gguf_activations = ("gelu_new", "gelu_pytorch_tanh")

    def config_for(self, size: Size) -> dict[str, Any]:
        return {
            "n_layer": size.layers,
            "n_embd": size.width,
            "n_head": size.heads,
            "activation_function": "gelu_pytorch_tanh",  # This is GPT-2's GELU in one kernel.
        }

    def shard_sublayers(self, model: Any, world_size: int) -> Iterator[Sublayer]:
        dropout = model.config.attn_pdrop
        for layer in model.transformer.h:
            attention, mlp = layer.attn, layer.mlp
            attention.split_size //= world_size
            yield Sublayer(
                attention, [attention.c_attn], attention.c_proj, fused=3, dropout=dropout
            )
            yield Sublayer(mlp, [mlp.c_fc], mlp.c_proj)

    def prepare_for_saving(self, model: Any, init_type: str | None) -> None:
        positions = model.config.n_ctx = model.config.n_positions  # llama.cpp's converter reads it.
        if positions <= _SHORT_CONTEXT:
            model.generation_config.max_length = positions

    def gguf_values(self, config: Any) -> dict[str, Any]:
        return {
            "feed_forward_length": config.n_inner or 4 * config.n_embd,
            "layer_norm_eps": config.layer_norm_epsilon,
        }


class Llama(Decoder):
    """Llama: causal, with rotary positions and a gated feed-forward network."""

    name = model_type = "llama"
    is_rotary = can_add_positions = True
    gguf_activations: tuple[str, ...] = ("silu",)

    def config_for(self, size: Size) -> dict[str, Any]:
        return super().config_for(size) | {
            "num_key_value_heads": size.heads,
            "intermediate_size": _round_up(size.width * 8 / 3, 64),
            "tie_word_embeddings": True,
        }

    def shard_sublayers(self, model: Any, world_size: int) -> Iterator[Sublayer]:
        dropout = model.config.attention_dropout
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            projections = [attention.q_proj, attention.k_proj, attention.v_proj]
            yield Sublayer(attention, projections, attention.o_proj, dropout=dropout)
            yield Sublayer(mlp, [mlp.gate_proj, mlp.up_proj], mlp.down_proj)

    def gguf_values(self, config: Any) -> dict[str, Any]:
        return {
            "feed_forward_length": config.intermediate_size,
            "head_count_kv": config.num_key_value_heads,
            "key_length": config.head_dim,
            "value_length": config.head_dim,
            "rope_dimension_count": config.head_dim,
            "rope_freq_base": config.rope_parameters["rope_theta"],
            "layer_norm_rms_eps": config.rms_norm_eps,
        }


class LlamaLike(Llama):
    """Qwen, Mistral, Gemma and the others of `llama_like`. They have no class of their own."""

    name = model_type = ""
    has_tensor_parallel = can_add_positions = False
    gguf_activations = ()

    def static_inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        return self.inputs(batch, config)  # One mask of ours would override a sliding window.


class Bert(Family):
    """BERT: masked, with learned positions."""

    name = model_type = "bert"
    is_masked = can_add_positions = can_add_pooling_layer = has_bert_layers = True
    packing: Packing = "concat"
    keeps_documents_apart = has_known_layers = has_tensor_parallel = True
    tokenizer_kind = "wordpiece"
    lr_factor = 0.5
    common_names: ClassVar[dict[str, str]] = {
        "cls.predictions.transform.dense.": "lm_head.dense.",
        "cls.predictions.transform.LayerNorm.": "lm_head.layer_norm.",
        "cls.predictions.": "lm_head.",
    }
    _SHARED_VALUES = (
        *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
        *("intermediate_size", "hidden_act", "type_vocab_size", "layer_norm_eps"),
        *("hidden_dropout_prob", "attention_probs_dropout_prob", "tie_word_embeddings"),
    )

    def config_grown_from(self, source: Any, size: Size) -> dict[str, Any] | None:
        return family_of(source).config_as_bert(source)

    def config_as_bert(self, config: Any) -> dict[str, Any] | None:
        return {name: getattr(config, name) for name in self._SHARED_VALUES}

    def inputs(
        self, batch: Batch, config: Any, dtype: torch.dtype = torch.float32
    ) -> dict[str, Any]:
        return {
            "input_ids": batch["input_ids"],
            "position_ids": self.position_ids(batch, config),
            "attention_mask": additive_mask(same_piece(batch["position_ids"]), dtype),
        }

    def shard_sublayers(self, model: Any, world_size: int) -> Iterator[Sublayer]:
        dropout = model.config.attention_probs_dropout_prob
        for layer in model.base_model.encoder.layer:
            attention = layer.attention.self
            projections = [attention.query, attention.key, attention.value]
            yield Sublayer(attention, projections, layer.attention.output.dense, dropout=dropout)
            yield Sublayer(layer.intermediate, [layer.intermediate.dense], layer.output.dense)

    def head_transform(self, model: Any) -> Callable[[Tensor], Tensor]:
        transform: Callable[[Tensor], Tensor] = model.cls.predictions.transform
        return transform


class Roberta(Bert):
    """RoBERTa: a BERT whose positions start after the pad id."""

    name = model_type = "roberta"
    tokenizer_kind = "bpe"

    def config_for(self, size: Size) -> dict[str, Any]:
        return super().config_for(size) | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}

    def first_position(self, config: Any) -> int:
        return int(config.pad_token_id) + 1

    def head_transform(self, model: Any) -> Callable[[Tensor], Tensor]:
        head = model.lm_head
        return nn.Sequential(head.dense, nn.GELU(), head.layer_norm)


class XlmRoberta(Roberta):
    """XLM-RoBERTa is built as RoBERTa is. It comes only from a model or a configuration."""

    name = ""
    model_type = "xlm-roberta"


class DistilBert(Bert):
    """DistilBERT: a BERT without token types or a pooler, under other names."""

    name = ""
    model_type = "distilbert"
    has_tensor_parallel = has_bert_layers = False
    common_names: ClassVar[dict[str, str]] = {
        "transformer.layer.": "encoder.layer.",
        ".q_lin.": ".self.query.",
        ".k_lin.": ".self.key.",
        ".v_lin.": ".self.value.",
        ".out_lin.": ".output.dense.",
        ".sa_layer_norm.": ".attention.output.LayerNorm.",
        ".ffn.lin1.": ".intermediate.dense.",
        ".ffn.lin2.": ".output.dense.",
        ".output_layer_norm.": ".output.LayerNorm.",
        "vocab_transform.": "lm_head.dense.",
        "vocab_layer_norm.": "lm_head.layer_norm.",
        "vocab_projector.": "lm_head.decoder.",
    }

    def config_for(self, size: Size) -> dict[str, Any]:
        shape = {"n_layers": size.layers, "dim": size.width, "n_heads": size.heads}
        return shape | {"hidden_dim": 4 * size.width}

    def config_as_bert(self, config: Any) -> dict[str, Any]:
        return {
            "vocab_size": config.vocab_size,
            "hidden_size": config.dim,
            "num_hidden_layers": config.n_layers,
            "num_attention_heads": config.n_heads,
            "intermediate_size": config.hidden_dim,
            "hidden_act": config.activation,
            "type_vocab_size": 2,
            "layer_norm_eps": 1e-12,
            "hidden_dropout_prob": config.dropout,
            "attention_probs_dropout_prob": config.attention_dropout,
            "tie_word_embeddings": config.tie_word_embeddings,
        }

    def head_transform(self, model: Any) -> Callable[[Tensor], Tensor]:
        return nn.Sequential(model.vocab_transform, model.activation, model.vocab_layer_norm)


class ModernBert(Family):
    """ModernBERT: masked, with rotary positions and a mix of local and global layers."""

    name = model_type = "modernbert"
    is_masked = is_rotary = can_add_positions = True
    packing = "concat"
    keeps_documents_apart = has_known_layers = True

    def config_for(self, size: Size) -> dict[str, Any]:
        return super().config_for(size) | {"intermediate_size": 2 * size.width}

    def inputs(
        self, batch: Batch, config: Any, dtype: torch.dtype = torch.float32
    ) -> dict[str, Any]:
        in_same_piece = same_piece(batch["position_ids"])
        indices = torch.arange(in_same_piece.shape[1], device=in_same_piece.device)
        in_window = (indices[:, None] - indices).abs() <= config.local_attention // 2
        return {
            "input_ids": batch["input_ids"],
            "position_ids": batch["position_ids"],
            "attention_mask": {
                "full_attention": additive_mask(in_same_piece, dtype),
                "sliding_attention": additive_mask(in_same_piece & in_window, dtype),
            },
        }

    def head_transform(self, model: Any) -> Callable[[Tensor], Tensor]:
        head: Callable[[Tensor], Tensor] = model.head
        return head

    def task_config(self) -> dict[str, Any]:
        """Pretraining gives the first token no special role, and the published models pool so."""
        return {"classifier_pooling": "mean"}


class LongEncoder(Bert):
    """What the families with sparse attention share. A BERT or RoBERTa can grow into one."""

    has_tensor_parallel = False
    has_long_rows = True
    tokenizer_kind = "bpe"

    def attention_config(self, size: Size) -> dict[str, Any]:
        """Return the configuration's values for its sparse attention."""
        raise NotImplementedError

    def config_for(self, size: Size) -> dict[str, Any]:
        return super().config_for(size) | self.attention_config(size)

    def config_grown_from(self, source: Any, size: Size) -> dict[str, Any] | None:
        inherited = super().config_grown_from(source, size)
        return inherited and inherited | self.attention_config(size)

    def config_as_bert(self, config: Any) -> None:
        """Its layers have learnt to attend otherwise."""

    def default_seq_len(self, size: Size) -> int:
        return size.long_seq_len


class Longformer(LongEncoder, Roberta):
    """Longformer: a RoBERTa for long rows, whose attention is a sliding window."""

    name = model_type = "longformer"
    packing = "best-fit"
    takes_token_types = False
    has_two_separators = True  # It finds the end of a question by them.

    def attention_config(self, size: Size) -> dict[str, Any]:
        return {"attention_window": min(size.long_seq_len // 8, 512)}

    def gap(self, config: Any) -> int:
        """Attention reaches half a window, so that much padding keeps documents apart."""
        return int(np.max(config.attention_window)) // 2

    def position_ids(self, batch: Batch, config: Any) -> Tensor:
        """Padding gets the pad id as its position, and text counts on from there."""
        return batch["position_ids"] + int(config.pad_token_id) + batch["attention_mask"]

    def inputs(
        self, batch: Batch, config: Any, dtype: torch.dtype = torch.float32
    ) -> dict[str, Any]:
        positions = self.position_ids(batch, config)
        return Family.inputs(self, batch, config) | {"position_ids": positions}

    def attention_kernels(self, config: Any) -> tuple[str, ...]:
        return FLASH, BLOCKWISE

    def own_attention(self, model: Any) -> list[tuple[nn.Module, Callable[..., Any]]]:
        layers = model.base_model.encoder.layer
        return [(layer.attention.self, long_rows.longformer_attention) for layer in layers]

    def hidden_states(self, model: Any, inputs: Batch, attend: Attention, pieces: Pieces) -> Tensor:
        return long_rows.longformer_hidden_states(model.base_model, inputs, attend, pieces)

    def _local_and_global_projections(self, model: Any) -> Iterator[tuple[Any, Any]]:
        for layer in model.longformer.encoder.layer:
            attention = layer.attention.self
            for name in ("query", "key", "value"):
                yield getattr(attention, name), getattr(attention, f"{name}_global")

    def prepare_for_training(self, model: Any) -> None:
        """Pretraining has no global token, so the global projections get no gradient."""
        for _, global_projection in self._local_and_global_projections(model):
            global_projection.requires_grad_(False)
        self.prepare_for_task(model)

    def prepare_for_task(self, model: Any) -> None:
        for layer in model.base_model.encoder.layer:
            long_rows.guard_longformer(layer.attention.self)

    def prepare_for_saving(self, model: Any, init_type: str | None) -> None:
        """Untrained global projections take the weights that the local ones have learnt."""
        if init_type != self.model_type:
            for local_projection, global_projection in self._local_and_global_projections(model):
                global_projection.load_state_dict(local_projection.state_dict())

    def fit_attention(self, model: Any, length: int) -> None:
        """Rows are padded to a whole window, and any window that spans the row gives one result."""
        trained = vars(model).setdefault("trained_windows", list(model.config.attention_window))
        model.config.attention_window = [min(window, 2 * max(length, 2)) for window in trained]
        layers = model.base_model.encoder.layer
        for layer, window in zip(layers, model.config.attention_window, strict=True):
            layer.attention.self.one_sided_attn_window_size = window // 2


class BigBird(LongEncoder):
    """BigBird: a BERT for long rows, which attends to near, global and random blocks."""

    name = "bigbird"
    model_type = "big_bird"
    packing = "none"
    keeps_documents_apart = False  # Its global and random blocks reach across any border.
    stock_attention_is_fp32 = True

    def attention_config(self, size: Size) -> dict[str, Any]:
        block_size = min(size.long_seq_len // 32, 64)
        return {"attention_type": "block_sparse", "block_size": block_size, "num_random_blocks": 3}

    def config_for(self, size: Size) -> dict[str, Any]:
        return super().config_for(size) | {"hidden_act": "gelu"}

    def positions_needed(self, config: Any, seq_len: int) -> int:
        return _round_up(seq_len, config.block_size)

    def _is_sparse(self, config: Any) -> bool:
        return bool(config.attention_type == "block_sparse")

    def _dense_up_to(self, config: Any) -> int:
        return int((5 + 2 * config.num_random_blocks) * config.block_size)

    def shortest_row(self, config: Any) -> int:
        return self._dense_up_to(config) + int(config.block_size)

    def check(self, config: Any, seq_len: int) -> None:
        dense_up_to = self._dense_up_to(config)
        if self._is_sparse(config) and seq_len <= dense_up_to:
            raise CorpusmillError(
                f"--seq-len {seq_len} is too short for this BigBird: up to {dense_up_to} tokens it "
                "turns to full attention for good. "
                f"Give at least {self.shortest_row(config)}, or use --model bert."
            )

    def inputs(
        self, batch: Batch, config: Any, dtype: torch.dtype = torch.float32
    ) -> dict[str, Any]:
        return {name: batch[name] for name in ("input_ids", "attention_mask", "position_ids")}

    def attention_kernels(self, config: Any) -> tuple[str, ...]:
        return (BLOCKWISE,) if self._is_sparse(config) else ()

    def own_attention(self, model: Any) -> list[tuple[nn.Module, Callable[..., Any]]]:
        layers = model.base_model.encoder.layer
        return [(layer.attention.self, long_rows.bigbird_attention) for layer in layers]

    def hidden_states(self, model: Any, inputs: Batch, attend: Attention, pieces: Pieces) -> Tensor:
        return long_rows.bigbird_hidden_states(model.base_model, inputs)

    def keys_per_query(self, config: Any, keys: float) -> float:
        if not self._is_sparse(config):
            return keys
        return float(min(keys, (7 + config.num_random_blocks) * config.block_size))

    def stock_attention_bytes(self, config: Any, seq_len: int) -> int:
        """It fills in every head's full attention matrix, only to return it."""
        return 4 * int(config.num_attention_heads) * seq_len**2

    def prepare_for_training(self, model: Any) -> None:
        if model.bert.pooler is not None:
            model.bert.pooler.requires_grad_(False)
        for layer in model.bert.encoder.layer:
            long_rows.guard_bigbird(layer.attention.self)

    def fit_attention(self, model: Any, length: int) -> None:
        """Sparse attention depends on a row's padding, and the first short row ends it for good."""
        model.base_model.set_attention_type("original_full")

    def task_config(self) -> dict[str, Any]:
        return {"attention_type": "original_full"}


def _round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


FAMILIES = {
    family.name: family
    for family in (Gpt2(), Llama(), Bert(), Roberta(), ModernBert(), Longformer(), BigBird())
}
_WITHOUT_A_NAME = (XlmRoberta(), DistilBert())


def family_of(config: Any) -> Family:
    """Return a configuration's family, or refuse one that is not of a language model."""
    from transformers.models.auto import modeling_auto

    model_type = config.model_type
    is_causal = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_masked = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not (is_causal or is_masked):  # The user may have registered a class.
        is_causal, is_masked = (
            type(config) in auto._model_mapping  # noqa: SLF001
            for auto in (AutoModelForCausalLM, AutoModelForMaskedLM)
        )
    if getattr(config, "is_encoder_decoder", False) or not (is_causal or is_masked):
        raise CorpusmillError(
            f"The model type {model_type} is neither a causal nor a masked language model. "
            f"Use one of those, such as {', '.join(FAMILIES)}."
        )
    if is_masked and is_causal and getattr(config, "is_decoder", False):
        return Family()
    for family in (*FAMILIES.values(), *_WITHOUT_A_NAME):
        if family.model_type == model_type:
            return family
    if is_llama_like(config):
        return LlamaLike()
    return GenericMasked() if is_masked else Family()
