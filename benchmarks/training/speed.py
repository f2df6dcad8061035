"""`speed.py TEXT [MODEL...]`: train beside Trainer, on the same model, batch and precision."""

import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import (
    BERT,
    CORPUSMILL,
    GPT2,
    forget,
    program,
    row,
    run,
    scratch,
    table,
)

SHAPE = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4}
ENCODER = SHAPE | {"intermediate_size": 1024, "max_position_embeddings": 2064}
# Each model has a tokenizer, a batch size, a row length, and its changes to the default config.
MODELS = {
    "bert": (BERT, 16, 256, ENCODER),
    "gpt2": (GPT2, 16, 256, SHAPE),
    "longformer": ("FacebookAI/roberta-base", 2, 2048, ENCODER),
    "big_bird": ("FacebookAI/roberta-base", 2, 2048, ENCODER),
}
STEPS = 6
UNTIMED_STEPS = 2


def with_trainer(kind: str) -> None:
    """Time `Trainer` on our rows, so that only the loop differs. It keeps no documents apart."""
    import transformers

    import corpusmill

    _, batch_size, seq_len, _ = MODELS[kind]
    config = transformers.AutoConfig.from_pretrained("out/model")
    is_causal = kind == "gpt2"
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM
    rows = corpusmill.open("corpus").rows(seq_len, "causal" if is_causal else "mlm")
    dataset = [
        {k: r[k] for k in ("input_ids", "labels")} for r in rows.shuffled(STEPS * batch_size)
    ]
    ends = []

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ends.append(time.perf_counter())

    arguments = transformers.TrainingArguments(
        "hf",
        per_device_train_batch_size=batch_size,
        max_steps=STEPS,
        save_strategy="no",
        report_to=[],
    )
    model = auto.from_config(config)
    transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[Timer()]).train()
    step = statistics.median(b - a for a, b in pairwise(ends[UNTIMED_STEPS - 1 :]))
    Path("speed").write_text(str(batch_size * seq_len / step))


def compare(text: Path, kind: str) -> None:
    """Print one model's row of the table: both loops' speed and peak memory."""
    tokenizer, batch_size, seq_len, shape = MODELS[kind]
    forget()
    run(*CORPUSMILL, "prepare", text, "--tokenizer", tokenizer, "--out", "corpus")
    Path("config.json").write_text(json.dumps({"model_type": kind} | shape))
    flags = (
        "--batch-size",
        batch_size,
        "--seq-len",
        seq_len,
        "--steps",
        STEPS,
        "--packing",
        "concat",
    )
    # The classic recipe has the peer's optimizer and mask rate.
    fixed = ("--recipe", "classic", "--precision", "fp32", "--validation-fraction", 0)
    fixed += ("--out", "out")
    ours = run(*CORPUSMILL, "train", "corpus", "--model", "config.json", *flags, *fixed, weigh=True)
    lines = Path("out/metrics.jsonl").read_text().splitlines()[UNTIMED_STEPS:]
    speed = statistics.median(json.loads(line)["tokens_per_second"] for line in lines)
    theirs = run(*program("training.speed"), "--trainer", kind, weigh=True)
    their_speed = float(Path("speed").read_text())
    speeds = f"{speed:,.0f}", f"{their_speed:,.0f}", f"{speed / their_speed:.2f}"
    peaks = (
        f"{ours.peak / 1e9:.2f} GB",
        f"{theirs.peak / 1e9:.2f} GB",
        f"{ours.peak / theirs.peak:.0%}",
    )
    row(kind, f"{batch_size} × {seq_len:,}", *speeds, *peaks)


if sys.argv[1] == "--trainer":
    with_trainer(sys.argv[2])
else:
    with scratch(sys.argv[1]) as text:
        table(
            "Model", "Batch", "Tokens/s", "`Trainer`", "Times faster", "Peak", "`Trainer`", "Share"
        )
        for kind in sys.argv[2:] or MODELS:
            compare(text, kind)
