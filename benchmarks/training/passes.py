"""`passes.py TEXT [CASE...]`: which sizes, and how many passes, still help on a small corpus.

A corpus is the starts of evenly spaced documents of TEXT, under a vocabulary of 2,000. Name cases
by their numbers to run only those. With another checkout's src as PYTHONPATH, it measures that one.
"""

import json
import sys

import corpusmill
from benchmarks.harness import row, scratch, table

CHARACTERS = 450
# Each case has a model, a size, a number of documents, and the passes that are tried.
CASES = [
    ("gpt2", "tiny", 3500, (20,)),
    ("gpt2", "tiny", 3500, (4,)),
]


def main(source: str, *cases: str) -> None:
    with scratch(source) as text:
        lines = text.read_text("utf-8").splitlines()
        table("Model", "Size", "Training tokens", "Passes: validation loss at the end (lowest)")
        for case, (model, size, documents, tried) in enumerate(CASES):
            if cases and str(case) not in cases:
                continue
            some = (lines[number * len(lines) // documents] for number in range(documents))
            records = [{"text": json.loads(line)["text"][:CHARACTERS]} for line in some]
            kind, tokenizer = "wordpiece" if model == "bert" else "bpe", f"tokenizer-{case}"
            corpusmill.train_tokenizer(records, tokenizer, kind=kind, vocab_size=2000, quiet=True)
            corpus = corpusmill.prepare(records, tokenizer, f"corpus-{case}", quiet=True)
            options = {"size": size, "validation_fraction": 0.1, "quiet": True}
            losses = []
            for passes in tried:
                logged: list[dict] = []
                out = f"run-{case}-{passes}"
                corpusmill.train(
                    corpus, model, out, epochs=passes, callback=logged.append, **options
                )
                found = [line["val_loss"] for line in logged if "val_loss" in line]
                losses.append(f"{passes}: {found[-1]:.3f} ({min(found):.3f})")
            row(model, size, f"{logged[-1]['tokens'] // passes:,}", ", ".join(losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
