"""The keyword options of the public functions, for editors and type checkers.

scripts/keywords.py writes this file from the settings. Change those, and run `make keywords`.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

class _Tokenize(TypedDict, total=False):
    add_token: Sequence[str] | None
    special_tokens: Literal["text", "parse"] | None
    engine: Literal["auto", "reference"] | None

class _Job(TypedDict, total=False):
    on_error: Literal["stop", "skip"] | None
    workers: int | None
    memory: str | int | None
    ray: str | None
    trust_sizes: bool | None
    chunk_size: str | int | None

class _Shape(TypedDict, total=False):
    text_key: str | None
    template: str | None
    train_on: Sequence[str] | None
    examples: bool | None
    chat: bool | None
    chat_template: str | PathLike[str] | None
    messages_key: str | None
    prompt_key: str | None
    completion_key: str | None
    chosen_key: str | None
    rejected_key: str | None
    image_key: str | None
    caption_key: str | None
    image_dir: str | PathLike[str] | None
    image_token: str | None
    image_positions: int | None
    hook: str | None
    hook_arg: Sequence[str] | None
    ids_key: str | None
    keep_field: Sequence[str] | None
    normalize: Literal["none", "NFC", "NFKC", "NFD", "NFKD"] | None
    ftfy: bool | None
    wikitext_detokenize: bool | None

class _Read(TypedDict, total=False):
    format: (
        Literal[
            "auto",
            "jsonl",
            "json",
            "csv",
            "tsv",
            "txt",
            "parquet",
            "arrow",
            "fasta",
            "html",
            "warc",
            "wikipedia",
            "wikiextractor",
            "epub",
            "subtitles",
            "pdf",
            "docx",
            "xlsx",
        ]
        | None
    )
    encoding: str | None
    document_per: Literal["auto", "file", "paragraph", "line"] | None
    separator: str | None
    delimiter: str | None
    quoting: Literal["auto", "doubled", "backslash", "none"] | None
    no_header: bool | None
    hf_split: str | None
    hf_config: str | None
    hf_revision: str | None
    max_record_size: str | int | None

class _Vocabulary(TypedDict, total=False):
    kind: Literal["bpe", "wordpiece", "unigram"] | None
    vocab_size: int | None
    lowercase: bool | None
    prefix_space: bool | None
    language: str | None
    sample_size: str | int | None

class _Tokenizer(TypedDict, total=False):
    seed: int | None
    trim: str | PathLike[str] | None

class _TokenizeOfTokenizer(TypedDict, total=False):
    add_token: Sequence[str] | None

class _JobOfTokenizer(TypedDict, total=False):
    on_error: Literal["stop", "skip"] | None
    memory: str | int | None

class _ShapeOfTokenizer(TypedDict, total=False):
    text_key: str | None
    template: str | None
    train_on: Sequence[str] | None
    examples: bool | None
    chat: bool | None
    chat_template: str | PathLike[str] | None
    messages_key: str | None
    prompt_key: str | None
    completion_key: str | None
    chosen_key: str | None
    rejected_key: str | None
    image_key: str | None
    caption_key: str | None
    image_dir: str | PathLike[str] | None
    image_token: str | None
    image_positions: int | None
    hook: str | None
    hook_arg: Sequence[str] | None
    ids_key: str | None
    normalize: Literal["none", "NFC", "NFKC", "NFD", "NFKD"] | None
    ftfy: bool | None
    wikitext_detokenize: bool | None

class _Row(TypedDict, total=False):
    split: Literal["all", "train", "validation"] | None
    validation_fraction: float | None
    mask_probability: float | None
    whole_word: bool | None
    whole_word_masking: bool | None
    gap: int | None

class _Document(TypedDict, total=False):
    too_long: Literal["auto", "cut", "drop", "split"] | None
    cut_side: Literal["start", "end"] | None
    cut_field: Sequence[str] | None
    split_by: Literal["document", "prompt"] | None
    min_tokens: int | None
    dedupe: bool | None
    fim_rate: float | None
    fim_spm_rate: float | None
    fim_token: Sequence[str] | None

class _Curate(TypedDict, total=False):
    near_duplicates: bool | None
    similarity: float | None
    language: Sequence[str] | None
    language_share: float | None
    rules: bool | None
    threshold: Sequence[str] | None
    rules_file: str | PathLike[str] | None
    like: Sequence[str | PathLike[str]] | PathLike[str] | None
    keep: str | float | None
    exclude: Sequence[str | PathLike[str]] | PathLike[str] | None
    exclude_words: int | None
    where: Sequence[str | Callable[[Any], object]] | Callable[[Any], object] | None

class _JobOfCurate(TypedDict, total=False):
    workers: int | None
    memory: str | int | None
    ray: str | None

class _Show(TypedDict, total=False):
    row: int | None
    rows: int | None
    color: Literal["auto", "always", "never"] | None

class _RowOfShow(TypedDict, total=False):
    seq_len: int | None
    objective: Literal["causal", "mlm", "fim", "dpo"] | None
    packing: Literal["concat", "best-fit", "none"] | None
    seed: int | None
    split: Literal["all", "train", "validation"] | None
    validation_fraction: float | None
    mask_probability: float | None
    whole_word: bool | None
    whole_word_masking: bool | None
    gap: int | None

class _View(TypedDict, total=False):
    port: int | None
    host: str | None
    allow_host: Sequence[str] | None
    token: bool | None
    no_browser: bool | None
    image_dir: str | PathLike[str] | None
    corpus: Sequence[str | PathLike[str]] | PathLike[str] | None
    tokenizer: str | PathLike[str] | None
    data_params: str | PathLike[str] | None

class _Export(TypedDict, total=False):
    quantize: Literal["f16", "q8_0", "f32"] | None
    shuffle: bool | None
    shard_tokens: int | None
    workers: int | None

class _TokenizeOfCerebras(TypedDict, total=False):
    special_tokens: Literal["text", "parse"] | None

class _JobOfCerebras(TypedDict, total=False):
    memory: str | int | None
    ray: str | None

class _ReadOfCerebras(TypedDict, total=False):
    encoding: str | None
    max_record_size: str | int | None

class _Recipe(TypedDict, total=False):
    size: str | None
    init: str | PathLike[str] | None
    transfer: str | PathLike[str] | None
    branch: str | PathLike[str] | None
    recipe: Literal["tuned", "classic"] | None
    lora: int | None
    beta: float | None
    batch_size: int | None
    lr: float | None
    warmup_steps: int | None
    weight_decay: float | None
    dropout: float | None

class _RowOfTrain(TypedDict, total=False):
    seq_len: int | None
    objective: Literal["causal", "mlm", "fim", "dpo"] | None
    packing: Literal["concat", "best-fit", "none"] | None
    seed: int | None
    validation_fraction: float | None
    mask_probability: float | None
    whole_word: bool | None
    whole_word_masking: bool | None

class _Call(TypedDict, total=False):
    steps: int | None
    tokens: str | int | None
    epochs: float | None
    budget: str | None
    finish: bool | None
    checkpoint_every: str | int | None
    eval_every: int | None
    time_limit: str | None
    device: str | None
    parallel: Literal["ddp", "fsdp", "tensor"] | None
    rank_timeout: str | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    kernels: Literal["auto", "reference"] | None
    micro_batch_size: int | None
    device_memory: str | int | None
    tensorboard: bool | None
    wandb: bool | None
    dry_run: bool | None

class _TokenizeOfPretrain(TypedDict, total=False):
    tokenizer: str | PathLike[str] | None
    add_token: Sequence[str] | None
    special_tokens: Literal["text", "parse"] | None
    engine: Literal["auto", "reference"] | None

class _CurateOfPretrain(TypedDict, total=False):
    near_duplicates: bool | None
    similarity: float | None
    language_share: float | None
    rules: bool | None
    threshold: Sequence[str] | None
    rules_file: str | PathLike[str] | None
    like: Sequence[str | PathLike[str]] | PathLike[str] | None
    keep: str | float | None
    exclude: Sequence[str | PathLike[str]] | PathLike[str] | None
    exclude_words: int | None
    where: Sequence[str | Callable[[Any], object]] | Callable[[Any], object] | None

class _Scoring(TypedDict, total=False):
    text: Sequence[str | PathLike[str]] | PathLike[str] | None
    pairs: Sequence[str | PathLike[str]] | PathLike[str] | None

class _Eval(TypedDict, total=False):
    text: Sequence[str | PathLike[str]] | PathLike[str] | None
    pairs: Sequence[str | PathLike[str]] | PathLike[str] | None
    test: Sequence[str | PathLike[str]] | PathLike[str] | None
    label_key: str | None
    limit: int | None
    sample: int | None
    seed: int | None
    seq_len: int | None
    details: str | PathLike[str] | None

class _Compute(TypedDict, total=False):
    device: str | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    batch_size: int | None

class _ShapeOfEval(TypedDict, total=False):
    text_key: str | None
    template: str | None
    train_on: Sequence[str] | None
    examples: bool | None
    chat: bool | None
    chat_template: str | PathLike[str] | None
    messages_key: str | None
    prompt_key: str | None
    completion_key: str | None
    hook: str | None
    hook_arg: Sequence[str] | None
    ids_key: str | None
    normalize: Literal["none", "NFC", "NFKC", "NFD", "NFKD"] | None
    ftfy: bool | None
    wikitext_detokenize: bool | None

class _JobOfEval(TypedDict, total=False):
    on_error: Literal["stop", "skip"] | None

class _Example(TypedDict, total=False):
    test: str | PathLike[str] | None
    validation: str | PathLike[str] | None
    text_key: Sequence[str] | None
    label_key: str | None

class _Tuning(TypedDict, total=False):
    epochs: int | None
    batch_size: int | None
    lr: float | None
    dropout: float | None
    seq_len: int | None
    validation_fraction: float | None
    seed: int | None

class _CallOfFinetune(TypedDict, total=False):
    budget: str | None
    checkpoint_every: str | int | None
    time_limit: str | None
    device: str | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    kernels: Literal["auto", "reference"] | None
    micro_batch_size: int | None
    device_memory: str | int | None
    tensorboard: bool | None
    wandb: bool | None

class _ReadOfFinetune(TypedDict, total=False):
    format: (
        Literal[
            "auto",
            "jsonl",
            "json",
            "csv",
            "tsv",
            "txt",
            "parquet",
            "arrow",
            "fasta",
            "html",
            "warc",
            "wikipedia",
            "wikiextractor",
            "epub",
            "subtitles",
            "pdf",
            "docx",
            "xlsx",
        ]
        | None
    )
    encoding: str | None
    delimiter: str | None
    quoting: Literal["auto", "doubled", "backslash", "none"] | None
    no_header: bool | None

class _Search(TypedDict, total=False):
    top: int | None
    device: str | None

class _ShapeOfSearch(TypedDict, total=False):
    text_key: str | None
    template: str | None

class _Doctor(TypedDict, total=False):
    model: str | PathLike[str] | None
    size: str | None
    seq_len: int | None
    device: str | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None

class _Writing(TypedDict, total=False):
    tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    no_chat: bool | None
    system: str | None
    device: str | None

class _Record(TypedDict, total=False):
    field: Sequence[str] | Mapping[str, str] | None
    input: str | PathLike[str] | None
    out: str | PathLike[str] | None
    text_key: str | None
    batch_size: int | None

class _ReadOfSample(TypedDict, total=False):
    format: (
        Literal[
            "auto",
            "jsonl",
            "json",
            "csv",
            "tsv",
            "txt",
            "parquet",
            "arrow",
            "fasta",
            "html",
            "warc",
            "wikipedia",
            "wikiextractor",
            "epub",
            "subtitles",
            "pdf",
            "docx",
            "xlsx",
        ]
        | None
    )
    encoding: str | None
    document_per: Literal["auto", "file", "paragraph", "line"] | None
    delimiter: str | None
    quoting: Literal["auto", "doubled", "backslash", "none"] | None
    no_header: bool | None

class _Publish(TypedDict, total=False):
    private: bool | None
    language: str | None
    license: str | None

class PrepareKeywords(_Tokenize, _Job, _Shape, _Read): ...
class TokenizerKeywords(
    _Vocabulary, _Tokenizer, _TokenizeOfTokenizer, _JobOfTokenizer, _ShapeOfTokenizer, _Read
): ...
class RowsKeywords(_Row, _Document): ...
class CurateKeywords(_Curate, _JobOfCurate, _Read): ...
class ShowKeywords(_Show, _RowOfShow, _Document): ...
class ViewKeywords(_View, _RowOfShow, _Document): ...
class ExportKeywords(_Export, _RowOfShow, _Document): ...
class CerebrasKeywords(_TokenizeOfCerebras, _JobOfCerebras, _ReadOfCerebras): ...
class TrainKeywords(_Recipe, _RowOfTrain, _Call, _Document): ...
class PretrainKeywords(
    _Recipe,
    _RowOfTrain,
    _Call,
    _Document,
    _Vocabulary,
    _TokenizeOfPretrain,
    _Job,
    _Shape,
    _Read,
    _CurateOfPretrain,
    _Scoring,
): ...
class EvalKeywords(_Eval, _Compute, _ShapeOfEval, _Read, _JobOfEval): ...
class FinetuneKeywords(_Example, _Tuning, _CallOfFinetune, _ReadOfFinetune): ...
class SearchKeywords(_Search, _ShapeOfSearch, _Read, _JobOfEval): ...
class DoctorKeywords(_Doctor): ...
class SampleKeywords(_Writing, _Record, _ReadOfSample): ...
class ChatKeywords(_Writing): ...
class PublishKeywords(_Publish): ...
