"""A step on one device is read in a few files. Other hardware and fast kernels stay out of it."""

import sys
from pathlib import Path

import pytest
from ranks import configuration, exact

import corpusmill
from corpusmill._train.step import Trainer

SOURCE = Path(corpusmill.__file__).parent
STEP = {
    "_train/step.py",
    "_train/micro_batches.py",
    "_train/objectives.py",
    "_model/forward.py",
    "_model/families.py",
    "_train/optimizers.py",
    "_parallel/strategy.py",
    "_base/hashing.py",  # It gives dropout its seed.
}


@pytest.mark.parametrize(
    ("family", "others"), [("gpt2", set()), ("llama", set()), ("bert", {"_rows/collating.py"})]
)
def test_the_files_that_a_step_enters(corpus_path, monkeypatch, family, others):
    """A masked model also needs the mask that keeps its packed documents apart."""
    entered, real = set(), Trainer.step

    def traced(trainer, batch, step, lr, should_stop):
        sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_filename))
        try:
            return real(trainer, batch, step, lr)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(Trainer, "step", traced)
    exact(corpus_path, configuration(family), "run", steps=2)
    ours = {path.relative_to(SOURCE) for path in map(Path, entered) if SOURCE in path.parents}
    assert {path.as_posix() for path in ours} == STEP | others
