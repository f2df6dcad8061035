"""The last step of `pretrain`: `eval` on the files of --text and --pairs."""

from typing import Any

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.settings import parse
from corpusmill._evaluate import report
from corpusmill._evaluate.command import evaluate
from corpusmill._evaluate.pairs import read_pairs
from corpusmill._evaluate.settings import EvalOptions
from corpusmill._pretrain.settings import PretrainOptions
from corpusmill._read.sources import find_sources, inputs_of
from corpusmill._train.run import Run


def eval_options(options: PretrainOptions) -> EvalOptions | None:
    """The other settings of reading describe the inputs, and not a test set."""
    text, pairs = options.scoring.text, options.scoring.pairs
    if not text and not pairs:
        return None
    device = "cpu" if options.call.device in ("xla", "hpu") else options.call.device
    values = {"text": text, "pairs": pairs, "encoding": options.read.encoding, "device": device}
    return parse(EvalOptions, values)


def check_files(options: EvalOptions) -> None:
    """A wrong name must not show only after hours of training."""
    for name in options.eval.text:
        find_sources(inputs_of(name), options.read)
    for name in options.eval.pairs:
        read_pairs(name, options.read, None, SilentConsole())


def score(run: Run, options: EvalOptions, console: Console) -> dict[str, Any]:
    """Print the table, and return the model's entry of `eval --json`."""
    reports = evaluate([str(run)], options, console)
    console.say(report.table(reports))
    (scores,) = report.as_json(reports)["models"]
    return {"text": scores["text"], "pairs": scores["pairs"]}
