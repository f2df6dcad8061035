"""`kernel_speed.py TEXT OTHER [speed|memory] [MODEL...]`: beside a checkout without kernels.

Both train 4 layers of width 256 without dropout, on the same rows, with RoBERTa's vocabulary. The
other checkout has only the classic recipe.
"""

import json
import os
import statistics
import sys
from pathlib import Path

from benchmarks.harness import CORPUSMILL, ROOT, forget, row, run, scratch, table

SHAPE = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4}
SHAPE |= {"intermediate_size": 1024, "max_position_embeddings": 256}
LONG = ("longformer", "big_bird")
MODELS = ("gpt2", "llama", "bert", "roberta", "modernbert", *LONG)
STEPS, UNTIMED_STEPS, TOKENS_A_STEP = 8, 2, 4096
ROUNDS = int(os.environ.get("ROUNDS", 2))
CLASSIC = ("--recipe", "classic")


def train(checkout, model, seq_len, steps, *flags, weigh=False):
    forget()
    Path("config.json").write_text(json.dumps({"model_type": model} | SHAPE))
    command = ("env", f"PYTHONPATH={checkout / 'src'}", *CORPUSMILL, "train", "corpus")
    command += ("--model", "config.json", "--dropout", 0, "--seq-len", seq_len, "--steps", steps)
    command += ("--batch-size", max(1, TOKENS_A_STEP // seq_len), "--packing", "concat")
    return run(*command, "--validation-fraction", 0, "--out", "out", "--json", *flags, weigh=weigh)


def speed(other, models):
    table(
        *("Model", "Other, fp32", "Other, bf16", "fp32", "bf16", "`auto`", "It chose"),
        *("Times the other's better", "In fp32", "Tuned recipe", "Times"),
    )
    here = ROOT
    sides = [(other, "--precision", name) for name in ("fp32", "bf16")]
    sides += [(here, *CLASSIC, "--precision", name) for name in ("fp32", "bf16", "auto")]
    sides += [(here,)]
    for model in models:
        best, chosen = [0.0] * len(sides), set()
        for _ in range(ROUNDS):  # The sides take turns, and other programs can only slow one.
            for index, (checkout, *flags) in enumerate(sides):
                result = train(checkout, model, 2048 if model in LONG else 256, STEPS, *flags)
                lines = Path("out/metrics.jsonl").read_text().splitlines()[UNTIMED_STEPS:]
                median = statistics.median(json.loads(x)["tokens_per_second"] for x in lines)
                best[index] = max(best[index], median)
                if "auto" in flags:
                    chosen.add(json.loads(result.out)["precision"])
        better = max(best[:2])
        row(
            *(model, *(f"{x:,.0f}" for x in best[:5]), " and ".join(sorted(chosen))),
            *(f"{best[4] / better:.2f}", f"{best[2] / best[0]:.2f}"),
            *(f"{best[5]:,.0f}", f"{best[5] / better:.2f}"),
        )


def memory(other, models):
    table("Model", "Row", "Other's peak", "Peak", "Share")
    for model in (name for name in models if name in LONG):
        for seq_len in (4096, 16384):
            ours = train(ROOT, model, seq_len, 2, *CLASSIC, weigh=True).peak
            theirs = train(other, model, seq_len, 2, weigh=True).peak
            peaks = f"{theirs / 1e9:.2f} GB", f"{ours / 1e9:.2f} GB"
            row(model, f"{seq_len:,}", *peaks, f"{ours / theirs:.0%}")


def main(source, other, *names):
    other = Path(other).absolute()
    with scratch(source) as text:
        prepare = ("prepare", text, "--tokenizer", "FacebookAI/roberta-base", "--out", "corpus")
        run("env", f"PYTHONPATH={other / 'src'}", *CORPUSMILL, *prepare)
        for part in [p for p in (speed, memory) if p.__name__ in names] or (speed, memory):
            part(other, [name for name in MODELS if name in names] or MODELS)


if __name__ == "__main__":
    main(*sys.argv[1:])
