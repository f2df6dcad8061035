"""The tokenizers that a benchmark can be asked for: a Hub name, or a kind to train on its text."""

from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.harness import CORPUSMILL, run

KINDS = ("bpe", "wordpiece", "unigram")
HELP = "a Hub name; or bpe, wordpiece or unigram to train one, with :tr for Turkish lower-casing"


def tokenizer_for(choice: str, text: Path) -> tuple[str, str]:
    """What `prepare` is given, and the path of its tokenizer.json."""
    kind, _, language = choice.partition(":")
    if kind not in KINDS:
        hf_hub_download(choice, "tokenizer_config.json")
        return choice, hf_hub_download(choice, "tokenizer.json")
    folder = f"{kind}-{language}"
    sample = "3MB" if kind == "unigram" else "20MB"  # its trainer takes minutes on more
    flags = ["--kind", kind, "--sample-size", sample, "--out", folder]
    flags += ["--lowercase", "--language", language] if language else []
    run(*CORPUSMILL, "tokenizer", text, *flags)
    return folder, f"{folder}/tokenizer.json"
