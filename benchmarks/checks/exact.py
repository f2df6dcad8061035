"""`exact.py TEXT... [--tokenizers NAME...]`: every document's ids against the reference."""

import argparse
import sys
from itertools import islice

import numpy as np
import tokenizers

import corpusmill
from benchmarks.harness import BERT, GPT2, row, scratch, table, texts_in
from benchmarks.preparing.choices import HELP, KINDS, tokenizer_for

NAMES = (
    GPT2,
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-cased",
    BERT,
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    *KINDS,
    *(f"{kind}:tr" for kind in KINDS),
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", nargs="+", help="JSON Lines with a text field")
parser.add_argument("--tokenizers", nargs="+", default=NAMES, help=HELP)
given = parser.parse_args()

table("Text", "Tokenizer", "Engine", "Documents", "That differ")
wrong = 0
for source in given.texts:
    with scratch(source) as text:
        for choice in given.tokenizers:
            name, path = tokenizer_for(choice, text)
            corpus = corpusmill.prepare(text, name, special_tokens="parse", quiet=True)
            reference = tokenizers.Tokenizer.from_file(path)
            texts, documents, differing = texts_in(text), iter(corpus), 0
            while batch := list(islice(texts, 256)):
                for right in reference.encode_batch_fast(batch, add_special_tokens=False):
                    differing += not np.array_equal(next(documents), right.ids)
            wrong += differing + len(list(documents))
            row(source.rpartition("/")[2], choice, corpus.report["engine"], len(corpus), differing)
sys.exit(bool(wrong))
