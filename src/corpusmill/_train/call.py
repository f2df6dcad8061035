"""One call of `train`, `pretrain` or `finetune` on a run: its ranks, its claim and its time."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import FrameType

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import write_json
from corpusmill._base.heartbeat import Heartbeat
from corpusmill._base.units import MB
from corpusmill._device import accelerators, devices
from corpusmill._model.building import silence_transformers
from corpusmill._parallel.ranks import Ranks, join_ranks
from corpusmill._run import inventory
from corpusmill._run.commands import Invocation, note_call, write_options
from corpusmill._run.folder import Run, RunState
from corpusmill._run.ledger import TimeLedger, open_ledger, refunding_mistakes
from corpusmill._run.status import Ending, last_checkpoint
from corpusmill._train.settings import CallSettings

_SLOW_DRIVE = 20 * MB  # It writes this much a second.
_STEPS_PER_EVALUATION = 3  # Until it has been timed, a measurement is taken to last so many steps.


class Clock:
    """Says when to save and when to stop. Each rank has its own, so the ranks must agree."""

    def __init__(self, settings: CallSettings, began: float) -> None:
        self._interval = settings.checkpoint_every
        self._shorter_interval = math.inf
        self._deadline = None if settings.time_limit is None else began + settings.time_limit
        self._saved_at = time.monotonic()
        self._longest_step = 0.0
        self._last_save = 1.0
        self._last_evaluation: float | None = None
        self.signal: int | None = None
        self.has_run_out = False  # The time has been found to be up.

    def record_step(self, seconds: float) -> None:
        self._longest_step = max(self._longest_step, seconds)

    def expect_save(self, size: float) -> None:
        """Guess how long a save of so many bytes takes, until one has been timed."""
        self.record_save(size / _SLOW_DRIVE)

    def record_evaluation(self, seconds: float) -> None:
        self._last_evaluation = seconds

    def record_save(self, seconds: float) -> None:
        """Note how long a save takes, and start the wait for the next one."""
        self._saved_at = time.monotonic()
        self._last_save = seconds

    def record_start_of_save(self) -> None:
        """Start the wait for the next save, while this one goes on in the background."""
        self._saved_at = time.monotonic()

    def save_every(self, seconds: float) -> None:
        """Shorten the time between saves, but never so far that they take a tenth of it."""
        self._shorter_interval = seconds

    def seconds_to_stop(self) -> float:
        """Estimate how long a last measurement and two saves take."""
        evaluation = self._last_evaluation or _STEPS_PER_EVALUATION * self._longest_step
        return 1.2 * evaluation + 2 * self._last_save + 1

    def is_save_due(self, step: int) -> bool:
        if self._interval.steps:
            return step % self._interval.steps == 0
        seconds = min(self._interval.seconds, max(self._shorter_interval, 10 * self._last_save))
        return time.monotonic() - self._saved_at >= seconds

    def is_time_up(self) -> bool:
        """Return whether another step, a save and a last measurement might overrun the limit."""
        needed = 1.2 * self._longest_step + self.seconds_to_stop()
        if self._deadline is not None and time.monotonic() + needed > self._deadline:
            self.has_run_out = True
        return self.has_run_out

    def is_stop_requested(self) -> bool:
        return self.signal is not None

    @contextmanager
    def catch_signals(self, has_launcher: bool) -> Iterator[None]:
        """Turn SIGINT and SIGTERM into a request to save and stop.

        A second signal has its usual effect, except under a launcher such as torchrun. That passes
        signals on, so one request may well arrive twice.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def restore_handlers() -> None:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

        def request_stop(number: int, frame: FrameType | None) -> None:
            self.signal = number
            if not has_launcher:
                restore_handlers()

        numbers = (signal.SIGINT, signal.SIGTERM)
        previous = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            restore_handlers()


class Call:
    """What the stages of one call share. Every rank has one."""

    def __init__(
        self,
        settings: CallSettings,
        ranks: Ranks,
        console: Console,
        began: float,
        invocation: Invocation | None = None,
    ) -> None:
        self.invocation = invocation
        self.settings, self.ranks, self.console = settings, ranks, ranks.console(console)
        self.run, self.clock = Run(settings.out), Clock(settings, began)
        self.read_state()
        ranks.require_same({"--budget": settings.budget, "--finish": settings.finish})
        self.ledger: TimeLedger | None = None
        if settings.length in (None, "budget") and not settings.finish:
            with ranks.independently():
                self.ledger = open_ledger(self.run, self.state, settings.budget, began)
        self.heartbeat = self._new_heartbeat()  # It beats only while the run is claimed.
        self.stopped_by = 0  # This is the signal that training has stopped for, if any.
        self.failure: Ending | None = None  # This is recorded in place of the error.
        self._claim: ExitStack | None = None

    def read_state(self) -> None:
        """Give all ranks the state that rank 0 finds."""
        self.state = self.ranks.on_rank0(self.run.read_state_or_new, RunState)

    def refuse_unasked_cpu(self) -> None:
        with self.ranks.independently():
            devices.refuse_unasked_cpu(self.settings.device, self.state.device)

    def claim(self) -> None:
        """Create the run, and keep other calls out of it until `release`. This is for rank 0."""
        if self._claim:
            return
        self.run.create(self.state)
        stack = ExitStack()
        self.heartbeat = stack.enter_context(self._new_heartbeat())
        self._claim = stack
        for sign in (self.run.starting, self.run.ending):
            sign.unlink(missing_ok=True)
        self.run.remove_temporary_files()
        inventory.remember(self.run)
        if not self.run.has_saved(self.state):  # Otherwise this call may yet be refused.
            self.note_command()
        if not self.ledger:
            self.run.time.unlink(missing_ok=True)

    def note_command(self) -> None:
        """Put this call into the state, and bring options.yaml up to date. This is for rank 0."""
        if self.invocation:
            note_call(self.run, self.state, self.invocation, self.settings.length)
        write_options(self.run, self.state, self.console)

    def _new_heartbeat(self) -> Heartbeat:
        return self.run.heartbeat(self.console, self.ledger.write if self.ledger else None)

    def release(self, ending: Ending | None = None) -> None:
        """Give the run up, if this call has it. The state tells of one that is finished."""
        claim, self._claim = self._claim, None
        if not claim:
            return
        # The disk may be full, or the run may be another call's by now.
        with claim, suppress(OSError, CorpusmillError):
            if ending and not self.state.has_ended:
                self.heartbeat.check_now()
                write_json(self.run.ending, ending)

    def end(self, error: BaseException | None) -> None:
        """Record the error, as the terminal will show it."""
        if error and self._claim and os.path.exists(self.run.metrics):
            with suppress(OSError):
                self.console.say(f"This call ends here. {last_checkpoint(self.run)}")
        # Without an error, only the dry run of `pretrain` still has its claim.
        ending = Ending.of_error(error) if error else Ending("stopped", "It was a dry run.")
        self.release(self.failure or ending)


@contextmanager
def open_call(
    settings: CallSettings,
    console: Console,
    began: float,
    is_alone: bool = False,
    invocation: Invocation | None = None,
) -> Iterator[Call]:
    """Join the other ranks, if any. The time limit counts from the monotonic time `began`."""
    run = Run(settings.out)
    joining = join_ranks(settings.parallel, settings.rank_timeout, settings.out)
    with (
        refunding_mistakes(run, began),
        ExitStack() as at_the_end,  # By then, the contexts below have put an error into words.
        explain_os_errors(run),
        nullcontext(Ranks()) if is_alone else joining as ranks,
        accelerators.explain_out_of_memory(),
        silence_transformers(),
        devices.keeping_generators(),
    ):
        call = Call(settings, ranks, console, began, invocation)
        at_the_end.push(lambda kind, error, trace: call.end(error))
        yield call
    if call.stopped_by:
        signal.raise_signal(call.stopped_by)  # Now that the run is safe, end as was asked.
