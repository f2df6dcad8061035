"""`speed.py TEXT [trainer|kernels|memory]... [MODEL...]`: the speed and memory of a step on a CPU.

Each model has 4 layers of width 256. The recipe is the classic one, which has the optimizer and the
mask rate of `Trainer`.
"""

import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import BERT, CORPUSMILL, GPT2, forget, program, row, run, scratch, table

ROBERTA = "FacebookAI/roberta-base"
SHAPE = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4}
LONG = ("longformer", "big_bird")
MODELS = ("gpt2", "llama", "bert", "roberta", "modernbert", *LONG)
PEER_TOKENIZERS = {"bert": BERT, "gpt2": GPT2} | dict.fromkeys(LONG, ROBERTA)
STEPS, PEER_STEPS, UNTIMED_STEPS, TOKENS_A_STEP = 8, 6, 2, 4096


def row_length(kind: str) -> int:
    return 2048 if kind in LONG else 256


def train(text, tokenizer, kind, seq_len, steps, *flags, positions=256, weigh=False):
    forget()
    run(*CORPUSMILL, "prepare", text, "--tokenizer", tokenizer, "--out", "corpus")
    shape = SHAPE | {"intermediate_size": 1024, "max_position_embeddings": positions}
    Path("config.json").write_text(json.dumps({"model_type": kind} | shape))
    flags += ("--model", "config.json", "--recipe", "classic", "--validation-fraction", 0)
    flags += ("--seq-len", seq_len, "--batch-size", max(1, TOKENS_A_STEP // seq_len))
    flags += ("--steps", steps, "--packing", "concat", "--out", "out")
    return run(*CORPUSMILL, "train", "corpus", *flags, weigh=weigh)


def last_speed() -> float:
    lines = Path("out/metrics.jsonl").read_text().splitlines()[UNTIMED_STEPS:]
    return statistics.median(json.loads(line)["tokens_per_second"] for line in lines)


def with_trainer(kind: str) -> None:
    """Time `Trainer` on our rows, so that only the loop differs. It keeps no documents apart."""
    import transformers

    import corpusmill

    seq_len = row_length(kind)
    batch_size = TOKENS_A_STEP // seq_len
    config = transformers.AutoConfig.from_pretrained("out/model")
    is_causal = kind == "gpt2"
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM
    rows = corpusmill.open("corpus").rows(seq_len, "causal" if is_causal else "mlm")
    dataset = [
        {k: r[k] for k in ("input_ids", "labels")} for r in rows.shuffled(PEER_STEPS * batch_size)
    ]
    ends = []

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ends.append(time.perf_counter())

    arguments = transformers.TrainingArguments(
        "hf",
        per_device_train_batch_size=batch_size,
        max_steps=PEER_STEPS,
        save_strategy="no",
        report_to=[],
    )
    model = auto.from_config(config)
    transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[Timer()]).train()
    step = statistics.median(b - a for a, b in pairwise(ends[UNTIMED_STEPS - 1 :]))
    Path("speed").write_text(str(batch_size * seq_len / step))


def trainer(text: Path, kinds: list[str]) -> None:
    table("Model", "Tokens/s", "`Trainer`", "Times faster", "Peak", "`Trainer`")
    flags = ("--precision", "fp32", "--kernels", "reference")
    for kind in filter(PEER_TOKENIZERS.get, kinds):
        case = text, PEER_TOKENIZERS[kind], kind, row_length(kind), PEER_STEPS
        ours = train(*case, *flags, positions=1024 if kind == "gpt2" else 2064, weigh=True)
        theirs = run(*program("training.speed"), "--peer", kind, weigh=True)
        speed, their_speed = last_speed(), float(Path("speed").read_text())
        peaks = (f"{each.peak / 1e9:.2f} GB" for each in (ours, theirs))
        row(kind, f"{speed:,.0f}", f"{their_speed:,.0f}", f"{speed / their_speed:.2f}", *peaks)


def kernels(text: Path, kinds: list[str]) -> None:
    table("Model", "fp32", "bf16")
    for kind in kinds:
        speeds = []
        for precision in ("fp32", "bf16"):
            flags = ("--dropout", 0, "--precision", precision)
            train(text, ROBERTA, kind, row_length(kind), STEPS, *flags)
            speeds.append(f"{last_speed():,.0f}")
        row(kind, *speeds)


def memory(text: Path, kinds: list[str]) -> None:
    table("Model", "Row", "Peak")
    for kind in (kind for kind in kinds if kind in LONG):
        for seq_len in (4096, 16384):
            peak = train(text, ROBERTA, kind, seq_len, 2, "--dropout", 0, weigh=True).peak
            row(kind, f"{seq_len:,}", f"{peak / 1e9:.2f} GB")


def main(source: str, *names: str) -> None:
    parts = (trainer, kernels, memory)
    with scratch(source) as text:
        for part in [part for part in parts if part.__name__ in names] or parts:
            part(text, [kind for kind in MODELS if kind in names] or list(MODELS))


if __name__ == "__main__":
    with_trainer(sys.argv[2]) if sys.argv[1] == "--peer" else main(*sys.argv[1:])
