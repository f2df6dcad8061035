"""The Gaudi example on a CPU. test_gaudi.py runs this under transformers 4.55."""

import json
import runpy
import shutil
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

import corpusmill

example = runpy.run_path(sys.argv[1])
corpus = corpusmill.prepare(sys.argv[2], sys.argv[3], "corpus", workers=1, quiet=True)
shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
Path("config.json").write_text(json.dumps(shape | {"model_type": "bert", "intermediate_size": 64}))
inputs = example["Inputs"]("corpus", "config.json", 96)
seen = []
Trainer, Arguments, extra = transformers.Trainer, transformers.TrainingArguments, {}
if find_spec("optimum"):
    # It asks Intel's software for its version, and the device for its memory. Neither is here.
    with patch("subprocess.run", return_value=subprocess.CompletedProcess([], 1, "1.24.0", "")):
        from optimum import habana
    patch("optimum.habana.transformers.trainer.get_hpu_memory_stats", return_value={}).start()
    Trainer, extra = habana.GaudiTrainer, {"gaudi_config": habana.GaudiConfig()}
    Arguments = partial(habana.GaudiTrainingArguments, use_lazy_mode=False)


class Watched(Trainer):
    def __init__(self, **given):
        super().__init__(**given, **extra)

    def compute_loss(self, model, inputs, *args, **kwargs):
        seen.append((model.training, dict(inputs)))
        return super().compute_loss(model, inputs, *args, **kwargs)


def train():
    seen.clear()
    options = {"max_steps": 30, "save_steps": 20, "eval_strategy": "steps", "eval_steps": 15}
    options |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    arguments = Arguments(
        "out", learning_rate=5e-3, use_cpu=True, report_to=[], disable_tqdm=True, **options
    )
    trainer = example["pretrain"](inputs, arguments, Watched)
    return trainer, [ids.tolist() for is_on, b in seen if is_on for ids in b["input_ids"]]


def leak(attention):
    """How far a document's logits in a packed row are from those that it gets alone."""
    model = transformers.BertForMaskedLM.from_pretrained("out", attn_implementation=attention)
    rows = corpus.rows(512, "mlm")
    batch = example["collator"](rows)([rows[len(rows) - 1], rows[0]])
    first, stop = torch.nonzero(batch["position_ids"][1] == 0)[1:3, 0].tolist()
    alone = model.eval()(input_ids=batch["input_ids"][1:, first:stop]).logits
    return [
        (model(**given).logits[1:, first:stop] - alone).abs().max().item()
        for given in (batch, batch | {"attention_mask": None})
    ]


trainer, trained_on = train()
found = {
    "transformers": transformers.__version__,
    "trainer": Trainer.__name__,
    "fingerprint": corpus.fingerprint,
    "shapes": sorted({str({name: list(v.shape) for name, v in b.items()}) for _, b in seen}),
    "rows": trained_on,
    "losses": [line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line],
    "leaks": [leak("sdpa"), leak("eager")],
}
shutil.rmtree("out/checkpoint-30")
Path("found.json").write_text(json.dumps(found | {"rows_after_resuming": train()[1]}))
