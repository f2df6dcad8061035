"""The peer of `train`: a plain `Trainer` on a stock model, for a number of seconds.

    python -m benchmarks.training.trainer_pretraining CORPUS RUN LR SECONDS

It takes the configuration and precision of RUN, and rows that are already tokenized and masked. Its
rate warms up over a twentieth of the time, and falls to 0 at the end. It prints its loss on the
rows and masks that RUN was validated on.
"""

import json
import sys
import time

import torch
import transformers

import corpusmill
from corpusmill._run.corpora import Corpora
from corpusmill._run.data import BatchLoader
from corpusmill._run.folder import Run
from corpusmill._train.objectives import loss_of

BATCH_SIZE = 16


class Timer(transformers.TrainerCallback):
    """Runs the schedule by the clock, so that no guess at the speed can wrong the peer."""

    def __init__(self, seconds):
        self.seconds, self.began = seconds, None

    def share(self):
        return (time.perf_counter() - self.began) / self.seconds if self.began else 0

    def rate(self, step):
        return max(0, min(0.01 + 20 * self.share(), (1 - self.share()) / 0.95))

    def on_train_begin(self, *args, **kwargs):
        self.began = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = self.share() >= 1


def validation_loss(model, recipe, corpus):
    rows = BatchLoader(recipe, Corpora.open(corpus).members, range(1)).validation_batch
    objective = loss_of(recipe.objective, recipe.data)
    with torch.no_grad():
        total = objective.loss(model.eval(), next(objective.make_inputs(rows)))["loss"]
    return total.item() / objective.count(rows)


def main(corpus, run, lr, seconds):
    state = Run(run).read_state()
    recipe = state.recipe
    is_masked = recipe.objective.name == "mlm"
    auto = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    transformers.set_seed(0)
    model = auto.from_config(transformers.AutoConfig.from_pretrained(f"{run}/model"))
    rows = corpusmill.open(corpus).rows(recipe.data.seq_len, recipe.objective.name, split="train")
    dataset = [{k: row[k] for k in ("input_ids", "labels")} for row in rows.shuffled(50_000)]

    timer = Timer(float(seconds))
    optimizer = torch.optim.AdamW(model.parameters(), float(lr), weight_decay=0.01, fused=True)
    arguments = transformers.TrainingArguments(
        f"{run}-peer",
        per_device_train_batch_size=BATCH_SIZE,
        max_steps=10**6,
        use_cpu=True,
        bf16=state.execution.precision == "bf16",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    optimizers = optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, timer.rate)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=dataset, optimizers=optimizers, callbacks=[timer]
    )
    tokens = trainer.train().global_step * BATCH_SIZE * recipe.data.seq_len
    print(json.dumps({"loss": validation_loss(model, recipe, corpus), "tokens": tokens}))


if __name__ == "__main__":
    main(*sys.argv[1:])
