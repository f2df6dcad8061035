"""`learning.py TEXT`: a tiny GPT-2's and BERT's validation loss against the unigram entropy."""

import sys

import numpy as np
from harness import GPT2, row, scratch, table

import corpusmill

with scratch(sys.argv[1]) as text:
    table("Model", "Tokenizer", "Steps", "Unigram entropy", "Validation loss")
    for model, tokenizer, steps in (
        ("gpt2", GPT2, 120),
        ("bert", "google-bert/bert-base-cased", 300),
    ):
        corpus = corpusmill.prepare(text, tokenizer, quiet=True)
        counts = np.bincount(np.concatenate(list(corpus)))
        shares = counts[counts > 0] / counts.sum()
        result = corpusmill.train(corpus, model, model, size="tiny", steps=steps, quiet=True)
        entropy = -(shares * np.log(shares)).sum()
        row(model, tokenizer, steps, f"{entropy:.2f}", f"{result['val_loss']:.2f}")
