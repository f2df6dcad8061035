"""One pass of TRL's `DPOTrainer` over pairs.jsonl, in mixed precision and without recomputation."""

import json
import sys
from pathlib import Path

import datasets
import torch
import transformers
import trl

name, batch, micro_batch = sys.argv[1], *map(int, sys.argv[2:])
roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
pairs = [
    {key: [{"role": role, "content": pair[key]}] for key, role in roles.items()}
    for pair in map(json.loads, Path("pairs.jsonl").read_text().splitlines())
]
load = transformers.AutoModelForCausalLM.from_pretrained
config = trl.DPOConfig(
    "trl",
    use_cpu=True,
    bf16=True,
    gradient_checkpointing=False,
    per_device_train_batch_size=micro_batch,
    gradient_accumulation_steps=batch // micro_batch,
    num_train_epochs=1,
    report_to=[],
)
trl.DPOTrainer(
    load(name, dtype=torch.float32),
    load(name, dtype=torch.float32),
    config,
    train_dataset=datasets.Dataset.from_list(pairs),
    processing_class=transformers.AutoTokenizer.from_pretrained(name),
).train()
