"""The keys of a ModelZoo configuration, with their defaults."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Chance = Annotated[float, Meta(ge=0, le=1)]
Size = Annotated[float, Meta(gt=0)]
Integers = Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"]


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
