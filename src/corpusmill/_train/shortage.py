"""Finding that a run needs more text than its sample has. `pretrain` then adds some."""

import math

from corpusmill._run.data import RunData, order_of
from corpusmill._run.metrics import Line
from corpusmill._run.recipe import Recipe
from corpusmill._train.call import Call
from corpusmill._train.callbacks import Callback

MARGIN = 1.5  # A sample is sized for so many times the run's tokens.
_LEAST_MARGIN = 1.1  # A new run needs so much, after curation and every filter.
# More text costs a pass over the input. A budget is better spent on repeating this share of a run.
_REPEATED_UNDER_BUDGET = 0.1


class TextShortageError(Exception):
    """The sample should be `factor` times as large. The run has come to `position` in its order."""

    def __init__(self, recipe: Recipe, factor: float, position: int) -> None:
        super().__init__(recipe, factor, position)
        self.recipe, self.factor, self.position = recipe, factor, position


def find_shortage(call: Call, data: RunData, done: int, steps: int) -> TextShortageError | None:
    """Tell whether a run that has `done` of its steps would repeat text, or a new one nearly."""
    recipe, rows = data.recipe, data.loader.rows
    reached, needed = done * recipe.data.batch_size, steps * recipe.data.batch_size
    position, enough_for = order_of(recipe, 0)[1] + reached, max(rows.unrepeated, reached)
    if call.settings.epochs:  # An epoch is a pass over all the input.
        return TextShortageError(recipe, math.inf, position)
    least = 1 - _REPEATED_UNDER_BUDGET * bool(call.ledger) if done else _LEAST_MARGIN
    if call.settings.finish or enough_for >= least * needed:
        return None
    return TextShortageError(recipe, 1 + (MARGIN * needed - enough_for) / len(rows), position)


class StopForText(Callback):
    """Stops a run whose budget has moved its end beyond its text, as a faster device does."""

    def __init__(self, call: Call, data: RunData) -> None:
        self._call, self._data = call, data
        self.shortage: TextShortageError | None = None

    def on_log(self, line: Line) -> bool:
        self.shortage = find_shortage(self._call, self._data, line["step"], self._call.state.steps)
        return self.shortage is not None
