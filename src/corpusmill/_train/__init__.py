"""Training a model.

Start with `step`, which shows one whole training step, `loop`, which repeats it, and `fit`, which
drives a run. What they compute comes from tables: `starts`, `objectives`, `optimizers` and
`evaluators`. `command` is `train`, from its options to its result.

On one device a step runs in eight files, and a test holds it to those. Read them in this order:

    step                  the four stages, and the `Loss` protocol
    micro_batches         splitting the rows, and further when memory runs out
    objectives            from rows to targets, and from the model to a summed loss
    _model/forward        running the model, with the output head only where there is a target
    _model/families       what each architecture needs for that
    optimizers            AdamW and Muon
    _parallel/strategy    all that a step asks of the hardware
    _base/hashing         the seeds of dropout and of the softmax's sample

An encoder's packed rows add `_rows/collating`, and a sampled softmax `_model/sampled_loss`.
"""
