"""--lora beside full training, and --objective dpo beside TRL's `DPOTrainer`.

    python -m benchmarks.training.adapting lora MODEL TEXT
    python -m benchmarks.training.adapting dpo_speed MODEL PAIRS COUNT
    python -m benchmarks.training.adapting dpo_learning MODEL PAIRS

TEXT is JSON Lines, and PAIRS is JSON Lines with `prompt`, `chosen` and `rejected`.
"""

import json
import random
import sys
from pathlib import Path

import corpusmill
from benchmarks import harness
from benchmarks.harness import CORPUSMILL, program, row, table

BATCH, RIVALS_MICRO_BATCH = 16, 4


def train(*flags: object) -> harness.Measured:
    return harness.run(*CORPUSMILL, "train", "corpus", "--json", *flags, weigh=True)


def lora(model: str, source: str) -> None:
    import peft
    import torch
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    with harness.scratch(source) as path:
        text = harness.write_texts("part.jsonl", harness.texts_in(path), 2e5)
        corpus = corpusmill.prepare(text, model, "corpus", quiet=True)
        usual = "--steps 4 --seq-len 256 --batch-size 2 --precision bf16 --validation-fraction 0"
        table("Training", "Peak memory", "A checkpoint")
        for name, flags in (("full", []), ("lora", ["--lora", 16])):
            done = train("--init", model, "--out", name, *usual.split(), *flags)
            size = max(Path(name).glob("checkpoints/*/state.bin")).stat().st_size
            row(name, f"{done.peak / 1e9:.2f} GB", f"{size / 1e6:,.0f} MB")
        ids = torch.tensor(corpus[0][:128].tolist())[None]
        base = load(model, dtype=torch.float32)
        before, merged = base(ids).logits, load("lora/model")(ids).logits
        unmerged = peft.PeftModel.from_pretrained(base, "lora/adapter")(ids).logits
        print(f"Merged logits are within {(merged - unmerged).abs().max():.1e} of unmerged ones,")
        print(f"and up to {(merged - before).abs().max():.1f} from those before training.")


def prepare_pairs(pairs: list[dict], model: str, **shape: object) -> corpusmill.Corpus:
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return corpusmill.prepare("pairs.jsonl", model, "corpus", quiet=True, **shape)


def read_pairs(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def dpo_speed(model: str, source: str, count: str) -> None:
    """Each is timed as a whole process, so ours includes scoring the pairs, and its checkpoints."""
    with harness.scratch(source) as path:
        prepare_pairs(random.Random(0).sample(read_pairs(path), int(count)), model, chat=True)
        table("Trainer", "Time", "Peak memory")
        flags = f"--batch-size {BATCH} --precision bf16 --validation-fraction 0 --out run"
        done = train("--init", model, *flags.split())
        row("corpusmill", f"{done.seconds:.0f} s", f"{done.peak / 1e9:.2f} GB")
        rival = *program("training.adapting_rival"), model, BATCH, RIVALS_MICRO_BATCH
        done = harness.run(*rival, weigh=True)
        row("DPOTrainer", f"{done.seconds:.0f} s", f"{done.peak / 1e9:.2f} GB")


def dpo_learning(model: str, source: str) -> None:
    with harness.scratch(source) as path:
        prepare_pairs(read_pairs(path), model, chat_template="plain")
        train("--init", model, "--out", "run")
        held_out = json.loads(Path("run/references.jsonl").read_text().partition("\n")[0])["pairs"]
        table(f"Step ({len(held_out)} held-out pairs)", "Loss", "Margin", "Accuracy")
        for line in map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()):
            for step, prefix in ((0, "initial_val_"), (line["step"], "val_")):
                if f"{prefix}loss" in line:
                    row(step, *(f"{line[prefix + x]:.3f}" for x in ("loss", "margin", "accuracy")))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (lora, dpo_speed, dpo_learning)}
    parts[sys.argv[1]](*sys.argv[2:])
