"""Finding out whether a model that is built like Llama may be trained as one.

That takes two things of the installed `transformers`. Restarted positions must keep packed
documents apart, and the logits must be the last hidden states times the output matrix.
"""

from functools import cache
from typing import Any

import torch
import transformers

MODEL_TYPES = (
    *("gemma", "gemma2", "gemma3_text", "gpt_neox", "mistral", "olmo", "olmo2", "olmo3"),
    *("phi3", "qwen2", "qwen3", "smollm3"),
)
_MINIATURE = {
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,  # A leak is plain to see with weights this large.
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}


def is_llama_like(config: Any) -> bool:
    is_causal = not getattr(config, "use_bidirectional_attention", False)
    return config.model_type in MODEL_TYPES and is_causal and _passes_check(config.model_type)


@cache
@torch.no_grad()
def _passes_check(model_type: str) -> bool:
    """Compare a packed document's logits, computed our way, with the model's for it alone."""
    ids, positions = torch.arange(1, 10)[None], torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            config = transformers.AutoConfig.for_model(model_type, **_MINIATURE)
            model = transformers.AutoModelForCausalLM.from_config(config).eval()  # type: ignore[no-untyped-call]
        alone = model(input_ids=ids[:, 4:]).logits
        packed = model.base_model(input_ids=ids, position_ids=positions, use_cache=False)
        logits = model.get_output_embeddings()(packed.last_hidden_state[:, 4:])
    except Exception:  # Another release may want another configuration, and fail in any way.
        return False
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return bool(torch.allclose(logits, alone, atol=1e-3))
