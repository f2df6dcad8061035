"""A run's model as it stands, finished or not."""

from functools import partial
from typing import Any

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._tokenize.tokenizer import Tokenizer, load_stored
from corpusmill._train import configs, models
from corpusmill._train.checkpoints import Checkpoints
from corpusmill._train.finished import is_whole
from corpusmill._train.learner import load_weights
from corpusmill._train.ranks import Ranks
from corpusmill._train.run import Run, RunState


def load_trained(run: Run, record: RunState, console: Console) -> tuple[Any, Tokenizer, int]:
    """The model, its tokenizer and its step."""
    if not record.recipe or not record.corpus or not record.has_saved:
        raise CorpusmillError(f"The run {run} has saved nothing yet. Let it train for longer.")
    config = configs.restored(record.recipe.config)
    try:
        tokenizer = load_stored(run.tokenizer, record.corpus.tokenizer)
    except DamagedError:
        raise CorpusmillError(
            f"The tokenizer of {run} is damaged. Run its training command again to restore it."
        ) from None
    if is_whole(run, record):
        model = models.auto_class(config).from_pretrained(run.model)
        return model.eval(), tokenizer, record.steps
    model = models.fresh_model(config, record.recipe.seed)
    checkpoints = Checkpoints(run, record, console, Ranks())
    step = checkpoints.restore(partial(load_weights, model), record.steps)
    console.say(f"Using the checkpoint of step {step:,} of {record.steps:,}.")
    return model.eval(), tokenizer, step
