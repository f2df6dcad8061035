"""The peer of `gpu_speed.py`: it prints the tokens a second of `Trainer`, in each way that works.

    python -m benchmarks.training.trainer_speed CORPUS MODEL SIZE DEVICE

It first compiles, prints "ready" and waits for a line of input, so that several can compile at
once and be timed alone. Its rows are full and already masked. It gets no attention mask, so that
`transformers` can use FlashAttention, and so unlike a run it keeps no documents apart.
"""

import gc
import json
import math
import statistics
import sys
import time
import traceback
from functools import cache
from itertools import pairwise

import torch
import transformers

import corpusmill
from corpusmill._device import devices
from corpusmill._model.building import fresh_model
from corpusmill._model.configs import config_from_dict
from corpusmill._model.families import FAMILIES
from corpusmill._train.defaults import usual_parts

STEPS, UNTIMED_STEPS = 6, 2
MICRO_BATCH_TOKENS = 1 << 15  # This fills a GPU. It is halved if it does not fit.


@cache
def wait_for_turn():
    torch.cuda.empty_cache()
    print("ready", flush=True)
    sys.stdin.readline()


def measure(corpus, model, size, device, precision, way, micro_batch_size):
    config, objective, data, _ = usual_parts(model, size, None)
    micro_batch_size = min(micro_batch_size, data.batch_size)
    passes, ends = math.ceil(data.batch_size / micro_batch_size), []
    rows = corpusmill.open(corpus).rows(data.seq_len, objective.name)
    order = rows.shuffled(STEPS * passes * micro_batch_size)
    dataset = [{k: torch.from_numpy(row[k]) for k in ("input_ids", "labels")} for row in order]

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            devices.wait(torch.device(device))
            ends.append(time.perf_counter())
            wait_for_turn()

    arguments = transformers.TrainingArguments(
        f"peer-{model}",
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=passes,
        max_steps=STEPS,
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
    built = fresh_model(config_from_dict(config | {"use_cache": False}), 0)
    transformers.Trainer(built, arguments, train_dataset=dataset, callbacks=[Timer()]).train()
    seconds = statistics.median(b - a for a, b in pairwise(ends[UNTIMED_STEPS - 1 :]))
    return passes * micro_batch_size * data.seq_len / seconds


def speed_of(corpus, model, size, device, precision, way):
    rows = MICRO_BATCH_TOKENS // usual_parts(model, size, None)[2].seq_len
    while rows:
        try:
            return measure(corpus, model, size, device, precision, way, rows)
        except torch.OutOfMemoryError:
            rows //= 2
        except RuntimeError:
            traceback.print_exc()
            break
        finally:
            gc.collect()
    return 0


def main(corpus, model, size, device):
    """Longformer and BigBird are not compiled, as they read their masks' values in every layer."""
    precision, found = devices.likely_precision(torch.device(device)), {}
    if device != "cpu":
        torch.set_float32_matmul_precision("high")
    ways = [(precision, "compiled"), (precision, "eager"), ("fp32", "eager")]
    for way in ways[FAMILIES[model].has_long_rows :]:
        if way[1] != "compiled":
            wait_for_turn()
        if way[0] == precision or not any(found.values()):  # BigBird fails under autocast.
            found[", ".join(way)] = speed_of(corpus, model, size, device, *way)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
