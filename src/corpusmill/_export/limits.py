"""What each format can hold. Anything else is refused, never dropped."""

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import flag, non_defaults
from corpusmill._export.settings import ExportOptions
from corpusmill._rows.filters import filter_settings
from corpusmill._store.documents import Documents

STREAMS = ("megatron", "nanogpt", "llmc")
_OF_STREAMS = {"seq_len", "seed", "split", "validation_fraction", *filter_settings()}
_SAGEMAKER_VOCABULARY = 50257
_NANOGPT_VOCABULARY = 50304  # It assumes this without a meta.pkl, and we write no pickle.


def check(documents: Documents, options: ExportOptions, console: Console) -> None:
    format, holds, info = options.export.format, documents.holds, documents.tokenizer
    kinds = {"pairs": "preference pairs", "images": "images", "examples": "a loss mask"}
    if format not in ("hdf5", "parquet") and (kind := next(filter(holds.get, kinds), None)):
        raise CorpusmillError(
            f"{documents.folder} has {kinds[kind]}, which {format} cannot hold. "
            "Use --format parquet or hdf5."
        )
    if format == "nanogpt" and info.vocab_size > 1 << 16:
        raise CorpusmillError(
            f"The tokenizer {info.name} has ids up to {info.vocab_size - 1:,}, and nanogpt holds "
            "none above 65,535. Use --format megatron."
        )
    if format == "nanogpt" and info.vocab_size > _NANOGPT_VOCABULARY:
        console.warn(
            f"nanoGPT assumes {_NANOGPT_VOCABULARY:,} tokens, and this tokenizer has "
            f"{info.vocab_size:,}. Set `vocab_size` to that in its train.py."
        )
    if format == "llmc" and info.vocab_size > 1 << 16:
        console.warn(
            "ids above 65,535 need llm.c's format for Llama 3, which only its train_llama3.py "
            "reads. The C loader refuses these files."
        )
    given = non_defaults(options.rows) | non_defaults(options.per_document)
    given = {name: v for name, v in given.items() if v not in ("causal", "concat")}
    if format in STREAMS and (unused := sorted(given.keys() - _OF_STREAMS)):
        raise CorpusmillError(
            f"{format} holds whole documents, of which its trainer makes the rows, so "
            f"{flag(unused[0])} does not apply. Leave it out, or use --format parquet."
        )
    if format in STREAMS and "seq_len" in given:
        console.say(f"{format} holds whole documents, so --seq-len changes nothing.")
    if format == "sagemaker":
        if given.get("objective") == "mlm" or given.keys() & {"packing", "gap"}:
            raise CorpusmillError(
                "sagemaker has no labels, and its trainer learns from padding too. Leave out "
                "--objective mlm, --packing and --gap, or use --format parquet."
            )
        if info.vocab_size != _SAGEMAKER_VOCABULARY:
            console.warn(f"SageMaker's example assumes 50,257 tokens. Give it {info.vocab_size}.")
    if format == "hdf5" and "gap" in given:
        raise CorpusmillError("hdf5 cannot mark padding between documents. Leave out --gap.")
