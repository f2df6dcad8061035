"""Calls that wait at a known point, so that a test can look at their run, or kill them there."""

from contextlib import contextmanager
from pathlib import Path

from forks import in_a_process
from support import wait_for
from training import train

from corpusmill import _api


def _pause(*given):
    Path("paused").touch()
    wait_for(Path("go").exists)


def train_after_a_slow_start(corpus, **options):
    _api.check_training = _pause  # This is what imports torch.
    train(corpus, **options)


def train_until(step, corpus, **options):
    train(corpus, callback=lambda line: (line["step"] == step and _pause()) or None, **options)


@contextmanager
def paused(function, *args, **options):
    """Yield the call's process once it waits, and kill it afterwards."""
    process = in_a_process(function, *args, **options)
    try:
        assert wait_for(Path("paused").exists, process.is_alive)
        yield process
    finally:
        process.kill()
        process.join()
        for name in ("paused", "go"):
            Path(name).unlink(missing_ok=True)
