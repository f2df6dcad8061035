"""`passes.py TEXT`: which sizes, and how many passes, still help on a small corpus.

A corpus is the starts of evenly spaced documents of TEXT, under a vocabulary of 2,000.
"""

import json
import sys

from harness import row, scratch, table

import corpusmill

CHARACTERS = 450
# Each case has a model, a size, a number of documents, and the passes that are tried.
CASES = [
    ("gpt2", "2x64", 1000, (4, 8, 16)),
    ("gpt2", "2x96", 1000, (4,)),
    ("gpt2", "tiny", 1000, (4,)),
    ("gpt2", "4x192", 1000, (4,)),
    ("gpt2", "2x64", 3500, (4, 8, 16)),
    ("gpt2", "tiny", 3500, (4, 8)),
    ("bert", "2x64", 1000, (13, 26, 53)),
]


def main(source: str) -> None:
    with scratch(source) as text:
        lines = text.read_text("utf-8").splitlines()
        table("Model", "Size", "Training tokens", "Passes: validation loss of the last step")
        for case, (model, size, documents, tried) in enumerate(CASES):
            some = (lines[number * len(lines) // documents] for number in range(documents))
            records = [{"text": json.loads(line)["text"][:CHARACTERS]} for line in some]
            kind, tokenizer = "wordpiece" if model == "bert" else "bpe", f"tokenizer-{case}"
            corpusmill.train_tokenizer(records, tokenizer, kind=kind, vocab_size=2000, quiet=True)
            corpus = corpusmill.prepare(records, tokenizer, f"corpus-{case}", quiet=True)
            last: dict[str, float] = {}
            options = {"size": size, "validation_fraction": 0.1, "precision": "fp32"}
            options |= {"callback": last.update, "quiet": True}
            losses = []
            for passes in tried:
                corpusmill.train(corpus, model, f"run-{case}-{passes}", epochs=passes, **options)
                losses.append(f"{passes}: {last['val_loss']:.3f}")
            row(model, size, f"{last['tokens'] // passes:,}", ", ".join(losses))


if __name__ == "__main__":
    main(sys.argv[1])
