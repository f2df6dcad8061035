"""Whether a run is alive, and how far it has come."""

import time
from typing import Any

from corpusmill._base.heartbeat import is_beating
from corpusmill._run.folder import Run, RunState
from corpusmill._run.ledger import seconds_of_calls
from corpusmill._run.metrics import Line


def status_of(run: Run, state: RunState, last: Line | None) -> dict[str, Any]:
    """`state` is one of preparing, training, stopped, killed and finished.

    A call that ends in any orderly way takes its heartbeat with it, and a killed one leaves it.
    """
    is_alive = is_beating(run.beat)
    if is_alive is None:
        state = run.read_state()  # It may have finished since that was read.
    if is_alive:
        name = "training" if state.recipe else "preparing"
    elif state.has_ended:
        name = "finished"
    else:
        name = "stopped" if is_alive is None else "killed"
    # A line may lack its time.
    stepped_at = (last.get("time") or run.metrics.stat().st_mtime) if last else None
    budget = state.budget and {
        "seconds": state.budget.seconds,
        "spent": sum(seconds_of_calls(run, state.budget).values()),
    }
    return {
        "state": name,
        "stepped_at": stepped_at,
        # The browser's clock may be another machine's.
        "seconds_ago": stepped_at and max(0, round(time.time() - stepped_at)),
        "budget": budget,
    }
