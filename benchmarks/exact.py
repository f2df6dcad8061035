"""`exact.py TEXT...`: every document's ids against the reference, for eight tokenizers."""

import sys
from itertools import islice

import numpy as np
import tokenizers
from harness import BERT, GPT2, row, scratch, table, texts_in
from huggingface_hub import hf_hub_download

import corpusmill

NAMES = (
    GPT2,
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-cased",
    BERT,
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
)

table("Text", "Tokenizer", "Engine", "Documents", "That differ")
wrong = 0
for source in sys.argv[1:]:
    with scratch(source) as text:
        for name in NAMES:
            corpus = corpusmill.prepare(text, name, special_tokens="parse", quiet=True)
            reference = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
            texts, documents, differing = texts_in(text), iter(corpus), 0
            while batch := list(islice(texts, 256)):
                for right in reference.encode_batch_fast(batch, add_special_tokens=False):
                    differing += not np.array_equal(next(documents), right.ids)
            wrong += differing + len(list(documents))
            row(source.rpartition("/")[2], name, corpus.report["engine"], len(corpus), differing)
sys.exit(bool(wrong))
