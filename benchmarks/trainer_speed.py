"""The peer of `gpu.py`: it prints the tokens a second of `Trainer`, on a run's model and batch.

    python benchmarks/trainer_speed.py CORPUS RUN DEVICE PRECISION compiled|eager STEPS

Its rows are full and already masked. It gets no attention mask, so that `transformers` can use
FlashAttention, and so unlike the run it keeps no documents apart.
"""

import math
import statistics
import sys
import time
from itertools import pairwise

import torch
import transformers

import corpusmill
from corpusmill._model.building import fresh_model
from corpusmill._model.configs import config_from_dict
from corpusmill._run.folder import Run

UNTIMED_STEPS = 4


def measure(corpus, recipe, device, precision, way, steps, micro_batch_size):
    passes, ends = math.ceil(recipe.data.batch_size / micro_batch_size), []
    rows = corpusmill.open(corpus).rows(recipe.data.seq_len, recipe.objective.name)
    order = rows.shuffled(steps * passes * micro_batch_size)
    dataset = [{k: torch.from_numpy(row[k]) for k in ("input_ids", "labels")} for row in order]

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            if device != "cpu":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    if device != "cpu":
        torch.set_float32_matmul_precision("high")
    arguments = transformers.TrainingArguments(
        "peer",
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=passes,
        max_steps=steps,
        use_cpu=device == "cpu",
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        torch_compile=way == "compiled",
        optim="adamw_torch_fused",
        logging_nan_inf_filter=False,  # It would wait for the device after every pass.
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model = fresh_model(config_from_dict(recipe.model.config | {"use_cache": False}), 0)
    transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[Timer()]).train()
    seconds = statistics.median(b - a for a, b in pairwise(ends[UNTIMED_STEPS - 1 :]))
    return passes * micro_batch_size * recipe.data.seq_len / seconds


def main(corpus, run, device, precision, way, steps):
    state = Run(run).read_state()
    size = state.execution.micro_batch_size
    while size:
        try:
            return print(measure(corpus, state.recipe, device, precision, way, int(steps), size))
        except torch.OutOfMemoryError:
            size //= 2
    sys.exit("One row does not fit.")


if __name__ == "__main__":
    main(*sys.argv[1:])
