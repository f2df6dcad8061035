"""How much of its input a run prepares. Which records those are is in `_read/slices.py`.

The first slice is sized by a guess, which need not be right: if the run finds that it has too
little after curation, or is made longer, a further slice follows.

Of any part of the input with n records, a share p is off by more than 5 sqrt(p (1 - p) / n) less
than once in a million. Identical records count as one. The size, the length and the guard against
many passes are all chosen for the whole input, and not for the sample.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import digest, seed_of
from corpusmill._base.ownership import find_run
from corpusmill._base.units import MB
from corpusmill._curate.settings import parse_amount
from corpusmill._prepare.command import likely_tokens
from corpusmill._prepare.request import CorpusSpec
from corpusmill._pretrain.settings import PretrainOptions, choices_of
from corpusmill._read.formats import text_size
from corpusmill._read.sources import Source, find_sources, names_of
from corpusmill._run.folder import Run, RunState, SamplePlan
from corpusmill._store.folder import CorpusFolder
from corpusmill._train.branching import open_parent
from corpusmill._train.shortage import MARGIN

LEAST_INPUT = 250 * MB  # Less text is prepared in seconds.
LEAST_TOKENS = 10_000_000  # A hundredth of these fills the validation rows.
_MOST_SHARE = 0.75  # Beyond this, a sample saves less than a second pass would cost.
_CURATED_MARGIN = 1.7  # Curation may then drop a third, and no second pass is needed.
# Beside a sample, the usual tokenizer's training would be a large part of the wait.
_TOKENIZER_SAMPLE = "100MB"
_MOST_BYTES_PER_TOKEN = 10


def rounded_share(share: float) -> float:
    """Round up to two digits, so that a slightly other guess mostly gives the same sample."""
    if share > _MOST_SHARE:
        return 1.0
    digits = 1 - math.floor(math.log10(share))
    return round(math.ceil(share * 10.0**digits) / 10.0**digits, digits)


def tokenizer_defaults(
    state: RunState,
    options: PretrainOptions,
    sources: list[Source],
    budget_tokens: Callable[[], float],
) -> dict[str, str]:
    """A run's first call decides, since another tokenizer would undo all that was prepared."""
    call = options.call
    if state.source_options:
        is_short = state.source_options.get("sample_size") == _TOKENIZER_SAMPLE
    else:
        is_short = _may_be_sampled(sources, options) and (
            _MOST_BYTES_PER_TOKEN * (call.tokens or budget_tokens()) < _text_size(sources)
        )
    return {"sample_size": _TOKENIZER_SAMPLE} if is_short else {}


def plan_sample(
    state: RunState,
    options: PretrainOptions,
    spec: CorpusSpec,
    budget_tokens: Callable[[], float],
    console: Console,
) -> None:
    """Give a run that has saved nothing its plan. A killed call of the same length has made it."""
    call, earlier = options.call, state.sample
    sources, corpus = find_sources(spec.inputs, spec.read).sources, CorpusFolder(str(spec.out))
    seed, parent = _seed(options), _branched_from(options, spec)
    given = options.tokenize.tokenizer, options.recipe.init, options.recipe.branch
    names = [os.path.basename(name or "") for name in given]
    text = digest(seed, names, options.vocabulary, sum(source.size for source in sources))
    length = digest(call.tokens, call.budget)
    if earlier and (earlier.text, earlier.length) == (text, length):
        return
    if parent:  # With its parent's very corpus, a branch goes on in the same order.
        seed, shares = (parent.sample.seed, parent.sample.shares) if parent.sample else (0, [1.0])
    elif not earlier and corpus.chunks():  # An earlier release has begun on all of the input.
        shares = [1.0]
    else:
        share = 1.0
        if _may_be_sampled(sources, options):
            margin = _CURATED_MARGIN if choices_of(options).as_flags() else MARGIN
            wanted = max(LEAST_TOKENS, margin * (call.tokens or budget_tokens()))
            share = rounded_share(wanted / max(1, likely_tokens(spec, console)))
        shares = _prepared_shares(corpus, seed) if earlier and earlier.text == text else []
        shares += [share] * (share > max(shares, default=0))
    state.sample = SamplePlan(text, length, seed, shares)
    state.additions = parent.additions if parent else []


def _may_be_sampled(sources: list[Source], options: PretrainOptions) -> bool:
    """A data set or a stream may not tell its size, and --keep 1B asks for the best of all."""
    call, keep = options.call, options.curate.keep
    if not (call.tokens or call.budget) or (keep is not None and parse_amount(keep, "--keep")[1]):
        return False
    have_sizes = all(source.open and (source.size or source.local_path) for source in sources)
    return have_sizes and _text_size(sources) >= LEAST_INPUT


def _text_size(sources: list[Source]) -> int:
    return sum(text_size(source.path, source.size) for source in sources)


def _seed(options: PretrainOptions) -> int:
    """A run that starts from another's model draws anew, and does not get that one's text again."""
    seed = options.rows.seed
    folder = find_run(options.recipe.init) if options.recipe.init else None
    if folder and (earlier := Run(folder.path).read_state().sample):
        return seed_of("slices", seed, earlier.seed) >> 11
    return seed_of("slices", seed) >> 11  # So few bits come through any reader of JSON.


def _branched_from(options: PretrainOptions, spec: CorpusSpec) -> RunState | None:
    """Return the state of the parent of --branch, if that was given the same input."""
    if not options.recipe.branch:
        return None
    parent = open_parent(options.recipe.branch).state
    sources = parent.corpus.sources if parent.corpus else []
    is_same = (parent.source_options or {}).get("inputs", sources) == names_of(spec.inputs)
    # A parent that `train` made on another run's sample has no plan to follow.
    is_unplanned = not parent.sample and parent.corpus and parent.corpus.samples
    return parent if is_same and not is_unplanned else None


def _prepared_shares(corpus: CorpusFolder, seed: int) -> list[float]:
    with suppress(CorpusmillError):
        slices = corpus.read().slices
        return [each.high for each in slices if each.seed == seed] if slices else [1.0]
    return []
