"""One call of `eval`: check all that it names, then score the models one after another."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
import torch

from corpusmill._base.console import Console, printable
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import atomic_write
from corpusmill._base.hashing import digest
from corpusmill._base.units import format_size, plural
from corpusmill._evaluate import report, text_scores
from corpusmill._evaluate.pairs import Pair, read_pairs, score_pairs
from corpusmill._evaluate.report import ModelReport, ScoredPairs, ScoredText
from corpusmill._evaluate.scorers import CausalScorer, MaskedScorer, Progress, Scorer
from corpusmill._evaluate.settings import EvalOptions
from corpusmill._evaluate.texts import Text, TextReader, validation_text
from corpusmill._model.building import silence_transformers
from corpusmill._model.families import family_of
from corpusmill._parallel.shards import count_parameters
from corpusmill._read.sources import names_of
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train.card_files import refresh_card
from corpusmill._train.devices import check_precision, choose_eager_device
from corpusmill._train.pretrained import MODEL_FORMS, Pretrained, RunModel, open_pretrained
from corpusmill._train.results import Result, Score, keep_result

_LONGEST_CONTEXT = 4096
_MASKED_CONTEXT = 128  # Each token of a text costs a forward pass over this many.
_SHORTEST_CONTEXT = 4
_DETAILS_START = b'{"good_score": '


def evaluate(names: Sequence[str], options: EvalOptions, console: Console) -> list[ModelReport]:
    settings = options.eval
    if not names:
        raise CorpusmillError(f"No model was given. {MODEL_FORMS}")
    device = choose_eager_device(options.compute.device, "eval")
    check_precision(options.compute.precision, device)
    with (
        explain_os_errors("eval"),
        silence_transformers(),
        torch.random.fork_rng(devices=[]),
        tempfile.TemporaryDirectory(prefix="corpusmill-") as scratch,
    ):
        # A mistake in the last file must not show only after the first model has taken an hour.
        _check_details(options)
        pairs = [read_pairs(path, options.read, settings.limit, console) for path in settings.pairs]
        models = [_open(name, options) for name in names]
        texts = _texts_by_model(models, TextReader(Path(scratch), options, console), options)
        reports = [
            _ModelCall(model, device, options, console).score(own_texts, pairs)
            for model, own_texts in zip(models, texts, strict=True)
        ]
        if settings.details:
            _write_details(Path(settings.details).expanduser(), reports)
    return reports


def _open(name: str, options: EvalOptions) -> Pretrained:
    if Path(name).is_file() and (options.eval.text or options.eval.pairs):
        raise CorpusmillError(
            f"{name} is a file, and stands where a model should. Put --text or --pairs before "
            "each file, name their folder, or put their pattern in quotes."
        )
    model = open_pretrained(name)
    model.require_language_model()
    seq_len = options.eval.seq_len
    if seq_len is not None and not _SHORTEST_CONTEXT <= seq_len <= (model.seq_len or seq_len):
        longest = f"{model.seq_len:,}" if model.seq_len else "any number"
        raise CorpusmillError(
            f"--seq-len cannot be {seq_len} for {name}. Give from {_SHORTEST_CONTEXT} to {longest}."
        )
    if model.tokenizer.info.vocab_size > model.config.get_text_config().vocab_size:
        raise CorpusmillError(
            f"The tokenizer of {name} has more tokens than the model. Save the two together."
        )
    return model


def _texts_by_model(
    models: list[Pretrained], reader: TextReader, options: EvalOptions
) -> list[list[Text]]:
    settings = options.eval
    if settings.text or settings.pairs:
        return [[reader.read(path, model.tokenizer) for path in settings.text] for model in models]
    # A run may have trained on what another run held out, so each gets its own documents.
    own = [validation_text(model) if isinstance(model, RunModel) else None for model in models]
    first = next(filter(None, own), None)
    if first is None:
        raise CorpusmillError(
            f"{models[0].name} is not a run, so it has no validation documents. "
            "Give --text FILE or --pairs FILE."
        )
    return [
        [text or reader.retokenize(first, model.tokenizer, model.name)]
        for model, text in zip(models, own, strict=True)
    ]


class _ModelCall:
    """Loads one model and scores it."""

    def __init__(
        self, source: Pretrained, device: torch.device, options: EvalOptions, console: Console
    ) -> None:
        self._source = source
        self._device = device
        self._options = options
        self._console = console

    def score(self, texts: list[Text], pairs: list[list[Pair]]) -> ModelReport:
        source, settings = self._source, self._options.eval
        model, step, _ = source.load_language_model(self._console)
        is_masked = family_of(model.config).is_masked
        parameters = count_parameters(model)
        found = ModelReport(source.name, step, is_masked, parameters, _loses_case(source.tokenizer))
        try:
            scorer = self._scorer(model.to(self._device), is_masked)
            for text in texts:
                score = self._score_text(scorer, text)
                found.texts.append(ScoredText(text.name, text.key, score))
                key = digest([corpus.fingerprint for corpus in text.corpora], text.picked is None)
                amount = format_size(score.text_bytes)
                self._keep(text.name, amount, step, report.text_figures(score), key)
            for name, listed in zip(settings.pairs, pairs, strict=True):
                with self._progress(name) as progress:
                    scores = score_pairs(scorer, source.tokenizer, listed, progress)
                found.pairs.append(ScoredPairs(name, scores))
                key = digest([pair[:2] for pair in listed])
                amount = plural(len(listed), "minimal pair")
                self._keep(name, amount, step, [report.pairs_figure(scores)], key)
        except torch.OutOfMemoryError:
            raise CorpusmillError(
                f"{self._device} ran out of memory with {source.name}. Give --batch-size 1, "
                "a lower --seq-len, or --device cpu."
            ) from None
        return found

    def _scorer(self, model: Any, is_masked: bool) -> Scorer:
        known = min(self._source.seq_len or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
        kind = MaskedScorer if is_masked else CausalScorer
        seq_len = self._options.eval.seq_len or known
        return kind(
            model, self._source.tokenizer.info, seq_len, self._device, self._options.compute
        )

    def _score_text(self, scorer: Scorer, text: Text) -> text_scores.TextScore:
        settings, census = self._options.eval, text_scores.Census(text)
        with self._progress(text.name) as progress:
            if isinstance(scorer, CausalScorer):
                return text_scores.score_causal(scorer, text, census, progress)
            sample = text_scores.sample_of(census.tokens, settings.sample, settings.seed)
            context = settings.seq_len or _MASKED_CONTEXT
            return text_scores.score_masked(scorer, text, census, sample, context, progress)

    @contextmanager
    def _progress(self, file: str) -> Iterator[Progress]:
        detail = printable(f"{self._source.name} on {file}")
        with self._console.progress("Scoring", 1) as update:
            yield lambda share: update(share, detail)

    def _keep(
        self, file: str, amount: str, step: int | None, scores: list[Score], key: str
    ) -> None:
        """Keep a result in the run at once, so that a kill loses none that is finished."""
        source = self._source
        if not isinstance(source, RunModel) or not source.is_in_run or step is None:
            return
        result = Result(names_of([file])[0], amount, step, source.state.steps, scores)
        try:
            keep_result(source.run, result, key)
            refresh_card(source.run, source.state)
        except OSError as error:
            self._console.warn(f"the result cannot be kept in {source.run} ({error.strerror}).")


def _loses_case(tokenizer: Tokenizer) -> bool:
    normalizer = tokenizers.Tokenizer.from_buffer(tokenizer.json).normalizer
    return bool(normalizer and "A" not in normalizer.normalize_str("A"))


def _check_details(options: EvalOptions) -> None:
    settings = options.eval
    if not settings.details:
        return
    if not settings.pairs:
        raise CorpusmillError("--details lists the scores of minimal pairs. Give --pairs too.")
    path = Path(settings.details).expanduser()
    if path.exists() and not (path.is_file() and _starts_as_details(path)):
        raise CorpusmillError(
            f"--details {path} exists, and holds something else. Name a new file."
        )


def _starts_as_details(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_DETAILS_START)) in (_DETAILS_START, b"")


def _write_details(path: Path, reports: list[ModelReport]) -> None:
    with atomic_write(path) as pending:
        for model in reports:
            for _, scores in model.pairs:
                for pair, good, bad in zip(scores.pairs, scores.good, scores.bad, strict=True):
                    line = {"good_score": good, "bad_score": bad, "model": model.name}
                    pending.file.write(json.dumps(line | pair._asdict()).encode() + b"\n")
