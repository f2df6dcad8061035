from typing import Any, Literal

import msgspec

Mode = Literal[
    "pretraining", "finetuning", "dpo", "embedding_training", "embedding_generation", "custom"
]


class ModelZooSettings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The keys of a configuration that decide a document. The row length is not among them."""

    mode: Mode
    read_hook: str
    read_hook_kwargs: dict[str, Any]
    skips_bad_json: bool = False
    ftfy_normalizer: str | None = None  # None: no ftfy
    wikitext_detokenize: bool = False
    semantic_loss_weight: dict[str, int] = {}
    semantic_drop_mask: dict[str, bool] = {}
    semantic_attention_mask: dict[str, bool] = {}
    ignores_weights: bool = False
    chunk_len_to_split: int = 0
    remove_bos_in_chunks: bool = False
    eos_id: int | None = None
    sep_token: str = ""
    end_of_turn_token: str = ""
    chat_template: str = ""
    max_num_img: int = 0
    num_patches: int = 1
    image_token: str = ""
    token_generator: str = ""
    params: dict[str, Any] = {}  # the whole configuration, for a token generator
    # These say where things are, not what they are.
    image_dir: str = ""
    tokenizer_folder: str = ""
