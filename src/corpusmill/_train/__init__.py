"""Training a model on rows.

Start with `step`, which shows one whole training step, and `loop`, which repeats it. What they
compute comes from four tables: `objectives`, `optimizers`, `schedules` and `evaluators`. `command`
is one call of `train`, from its options to its result.

The viewer imports `run`, `recipe`, `data` and `metrics`, so those must not import torch.
"""
