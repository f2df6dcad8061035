"""Training a model.

Start with `step`, which shows one whole training step, `loop`, which repeats it, and `fit`, which
drives a run. What they compute comes from tables: `starts`, `objectives`, `optimizers` and
`evaluators`. `command` is `train`, from its options to its result.
"""
