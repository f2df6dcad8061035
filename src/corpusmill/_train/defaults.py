"""A new run's recipe: the rules that fill in whatever its first call does not give.

docs/recipes.md states the rules, and benchmarks/README.md has the measurements.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from corpusmill._base.console import Console
from corpusmill._base.ownership import find_run
from corpusmill._model import configs
from corpusmill._model.configs import Architecture
from corpusmill._model.experts import router_loss_weight
from corpusmill._model.families import FAMILIES, Family, family_of
from corpusmill._model.kernels.fused_loss import ALIGNMENT
from corpusmill._model.sizes import Size
from corpusmill._rows.settings import DocumentSettings, Packing
from corpusmill._rows.subset import usual_validation_fraction
from corpusmill._run.changes import model_digest
from corpusmill._run.corpora import Corpora
from corpusmill._run.data import usual_validation_rows
from corpusmill._run.folder import Run
from corpusmill._run.pretrained import config_of
from corpusmill._run.recipe import (
    Branch,
    DataSpec,
    Fresh,
    Masked,
    ModelSpec,
    NextToken,
    Objective,
    OptimizerSpec,
    PackedAttention,
    Recipe,
    ScheduleSpec,
    ValidationSpec,
)
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train import sheets
from corpusmill._train.objectives import CORPUS_LOSSES, choose_objective, tokenizer_for
from corpusmill._train.passes import Regularization, regularization, useful_passes
from corpusmill._train.settings import TrainOptions
from corpusmill._train.starts import asked_starter

_WEIGHT_DECAY = 0.1
_MIN_STEPS = 100
_BEST_MARGIN = 0.02
# Rows grow up to this length, until all but this share of the examples fit into one.
_LONGEST_GROWN_ROW, _MOST_EXAMPLES_CUT, _EXAMPLES_LOOKED_AT = 2048, 0.05, 1 << 16

# The tuned recipe.
_LR = 4e-3  # This is for 2 layers of width 128.
_MUON = OptimizerSpec(name="muon", weight_decay=_WEIGHT_DECAY, lr_scale=1.5, others_scale=2.5)
_RANDOM_VECTORS_LR_SCALE = 2.5  # Token vectors that start at random have further to go.
# With counted token vectors and a sampled softmax, small models took 0.4 to 0.6 of the time.
_COUNTED_STEPS, _MOST_COUNTED_TOKENS = 1024, 1 << 22  # The token vectors come from this much text.
# So many sampled logits, for each channel of each layer, cost a sixth as much as the layers.
_LOGITS_PER_CHANNEL, _LEAST_SAMPLED_LOGITS, _LEAST_SAMPLED_SHARE = 2, 1024, 1 / 8
# A wider model's loss falls too slowly for the saving to be a sure gain.
_WIDEST_SAMPLED = 384
_MASK_PROBABILITY = 0.3
_BATCH_PER_ROOT_OF_TOKENS = 1.45
_MIN_BATCH_TOKENS_PER_WIDTH = 16  # With fewer, Muon would take over a tenth of the step.
_AMPLE_BATCH_TOKENS_PER_WIDTH = 64  # From here five iterations stay within that too.
_WARMUP_STEPS_PER_LAYER = 10

# Trained weights want a gentler learning rate, and need little time to reach it.
_INIT_LR_FACTOR = 0.2
_INIT_MAX_WARMUP_STEPS = 50
# A small corpus gets more passes, is measured more often, and has more of it held out.
_INIT_MAX_PASSES, _INIT_ENOUGH_TOKENS = 3, 30_000_000
_INIT_MIN_BATCH_TOKENS = 1024
_INIT_MEASUREMENTS = 12
_INIT_HELD_OUT_DOCUMENTS, _INIT_MAX_HELD_OUT = 50, 0.1


class Sizing(NamedTuple):
    """The model's size and the tokens to train on, as they were given or as --budget has chosen."""

    size: str | None
    tokens: int | None

    @classmethod
    def given(cls, options: TrainOptions) -> "Sizing":
        return cls(options.recipe.size, options.call.tokens)


class _Facts(NamedTuple):
    """What the defaults follow from."""

    options: TrainOptions
    corpora: Corpora
    config: Any
    size: Size
    trained: str | None  # The model has the layers of this one.
    seq_len: int
    tokens: int | None
    ranks: int  # So many share out the rows of each step.
    is_sheet: bool

    @property
    def usual_batch_size(self) -> int:
        return max(1, self.size.tokens_per_step // self.seq_len)

    @property
    def usual_fraction(self) -> float:
        return usual_validation_fraction(max(map(len, self.corpora.members)))


class _Defaults(NamedTuple):
    """What the two recipes choose differently."""

    batch_size: int
    optimizer: OptimizerSpec
    schedule: ScheduleSpec
    validation: ValidationSpec
    objective: dict[str, float | None]  # An objective takes those of these fields that it has.
    counted_tokens: int = 0
    dropout: float = 0.0
    regularized_passes: float = 0  # The dropout and the weight decay suit so many passes.


def new_recipe(
    corpora: Corpora, options: TrainOptions, sizing: Sizing, ranks: int, console: Console
) -> tuple[Recipe, Tokenizer]:
    """Fill in what suits the model and the corpus. `ranks` share out the rows of each step."""
    given, starter = options.recipe, asked_starter(options)
    config, size, trained = architecture = starter.choose_config(given, sizing.size)
    family = family_of(config)
    has_pairs = all(corpus.holds["pairs"] for corpus in corpora.members)
    suits_dpo = has_pairs and given.init and not family.is_masked
    objective = choose_objective(config, options.rows.objective or ("dpo" if suits_dpo else None))
    loss = CORPUS_LOSSES[objective]
    starter.check_options(options, config)
    loss.check_options(options, config)
    tokenizer = tokenizer_for(corpora, objective, options.per_document)
    is_sheet = sheets.is_sheet(corpora, options, objective)
    most_cut = 0 if is_sheet else _MOST_EXAMPLES_CUT
    seq_len = options.seq_len or _row_length(corpora, architecture, given.model, most_cut)
    configs.fit_to_corpus(architecture, tokenizer.info, seq_len, bool(given.init), given.dropout)

    name, model = given.recipe or "tuned", given.model or family.name or config.model_type
    facts = _Facts(options, corpora, config, size, trained, seq_len, sizing.tokens, ranks, is_sheet)
    defaults = _RECIPES[name](facts)
    unregularized = {}
    if given.dropout is None:
        unregularized = configs.raise_hidden_dropout(config, defaults.dropout)
    if given.weight_decay is None and defaults.optimizer.weight_decay > _WEIGHT_DECAY:
        unregularized["weight_decay"] = _WEIGHT_DECAY
    recipe = Recipe(
        name=name,
        seed=options.rows.seed,
        model=ModelSpec(
            name=model,
            digest=model_digest(model),
            size=size.name,
            config=configs.config_to_dict(config),
            dropout=given.dropout,
        ),
        start=Fresh(is_tuned=name == "tuned", counted_tokens=defaults.counted_tokens),
        data=DataSpec(
            corpora=corpora.entries(),
            tokenizer=tokenizer.info.identity,
            seq_len=seq_len,
            batch_size=defaults.batch_size,
            packing=default_packing(family, corpora, options.per_document),
            attention=PackedAttention(family.keeps_documents_apart, family.gap(config)),
            per_document=options.per_document,
            useful_passes=useful_passes(loss.objective.rows_like, defaults.regularized_passes),
        ),
        objective=loss.objective(router_loss_weight=router_loss_weight(config)),  # type: ignore[call-arg]
        optimizer=defaults.optimizer,
        schedule=defaults.schedule,
        validation=replace(
            defaults.validation,
            best_margin=0.0 if trained else _BEST_MARGIN,
            start_competes=bool(trained),
        ),
        unregularized=unregularized,
    )
    recipe = loss.adjust(recipe.with_options(defaults.objective), corpora, options, ranks)
    recipe = starter.begin(recipe, options, tokenizer, console)
    if is_sheet:
        recipe = sheets.for_sheet(recipe, corpora, options, ranks)
    return recipe.with_options(options.given_for_recipe()), tokenizer


def _classic(facts: _Facts) -> _Defaults:
    """Plain AdamW, with the batch, the learning rate and the warm-up of the model's size."""
    lr, warmup_steps = _adamw_lr_and_warmup(facts)
    return _Defaults(
        batch_size=facts.usual_batch_size,
        optimizer=OptimizerSpec(name="adamw", weight_decay=_WEIGHT_DECAY),
        schedule=ScheduleSpec(name="wsd", lr=lr, warmup_steps=warmup_steps),
        validation=ValidationSpec(fraction=facts.usual_fraction),
        objective={},
    )


def _tuned(facts: _Facts) -> _Defaults:
    """Nothing follows from the number of --steps, so that an extended run equals a longer one."""
    given, call, seq_len = facts.options.recipe, facts.options.call, facts.seq_len
    if facts.trained:
        return _tuned_from_init(facts, facts.trained)
    family, (layers, width) = family_of(facts.config), configs.depth_and_width(facts.config)
    batch_size = given.batch_size or facts.usual_batch_size
    warmup_steps = _WARMUP_STEPS_PER_LAYER * layers
    lr = _LR * family.lr_factor**0.5 * (128 / width) ** 0.5 * (2 / layers) ** 0.25
    lr, against_repeats = float(f"{lr:.2g}"), Regularization(0.0, 0.0)
    passes = 0.0
    if not call.steps:
        tokens = facts.tokens or (call.epochs or 1) * facts.corpora.tokens
        suited = _batch_size(tokens, seq_len, _MIN_BATCH_TOKENS_PER_WIDTH * width)
        batch_size = given.batch_size or max(facts.ranks, suited)
        warmup_steps = max(1, min(warmup_steps, int(tokens / (batch_size * seq_len) / 10)))
        passes = 0 if facts.is_sheet else tokens / facts.corpora.tokens
    if passes:
        text = facts.corpora.tokens
        lr_per_pass = (given.lr or lr) * text / (batch_size * seq_len)
        weights_per_token = 12 * layers * width**2 / text
        against_repeats = regularization(passes, family.is_masked, weights_per_token, lr_per_pass)
    # A sheet is too short to tell which words are alike, and every one of its tokens matters.
    counts_neighbours = not (family.is_generic or facts.is_sheet)
    counted_tokens = min(_MOST_COUNTED_TOKENS, _COUNTED_STEPS * batch_size * seq_len)
    return _Defaults(
        batch_size=batch_size,
        optimizer=replace(
            _muon(batch_size * seq_len, width),
            weight_decay=max(_WEIGHT_DECAY, against_repeats.weight_decay),
            lr_scale=_MUON.lr_scale if counts_neighbours else _RANDOM_VECTORS_LR_SCALE,
        ),
        schedule=ScheduleSpec(name="long-decay", lr=lr, warmup_steps=warmup_steps),
        validation=ValidationSpec(fraction=facts.usual_fraction, rows=_validation_rows(facts)),
        objective={
            "mask_probability": _MASK_PROBABILITY,
            # The validation rows keep the usual share, so that all runs' losses can be compared.
            "validation_probability": facts.options.rows.mask_probability,
            "sampled_logits": None if facts.is_sheet else _sampled_logits(facts.config),
        },
        counted_tokens=counted_tokens * counts_neighbours,
        dropout=against_repeats.dropout,
        regularized_passes=passes,
    )


def _muon(batch_tokens: int, width: int) -> OptimizerSpec:
    is_ample = batch_tokens >= _AMPLE_BATCH_TOKENS_PER_WIDTH * width
    return replace(_MUON, iterations=5 if is_ample else 3)


def _sampled_logits(config: Any) -> int | None:
    """Sample the softmax where that spares over half of it. A masked model has fewer targets."""
    family, (layers, width) = family_of(config), configs.depth_and_width(config)
    if not family.has_known_layers or family.logit_cap(config) or width > _WIDEST_SAMPLED:
        return None
    least = max(_LEAST_SAMPLED_LOGITS, _LEAST_SAMPLED_SHARE * config.vocab_size)
    count = max(least, _LOGITS_PER_CHANNEL * layers * width) * (2 if family.is_masked else 1)
    return ALIGNMENT * math.ceil(count / ALIGNMENT) if 2 * count < config.vocab_size else None


def _tuned_from_init(facts: _Facts, init: str) -> _Defaults:
    """The weights are not ours to choose, and most were trained with AdamW, so that stays."""
    corpora, seq_len = facts.corpora, facts.seq_len
    passes = facts.options.call.epochs or _passes_from_init(corpora)
    tokens = facts.tokens or passes * corpora.tokens
    suited = min(facts.usual_batch_size, _batch_size(tokens, seq_len, _INIT_MIN_BATCH_TOKENS))
    batch_size = facts.options.recipe.batch_size or max(facts.ranks, suited)
    steps = math.ceil(tokens / (batch_size * seq_len))
    lr, warmup_steps = _adamw_lr_and_warmup(facts)
    warmup_steps = max(1, min(warmup_steps, steps // 10))
    return _Defaults(
        batch_size=batch_size,
        optimizer=OptimizerSpec(name="adamw", weight_decay=_WEIGHT_DECAY),
        schedule=ScheduleSpec(name="long-decay", lr=lr, warmup_steps=warmup_steps),
        validation=ValidationSpec(
            fraction=_held_out_from_init(init, corpora),
            rows=_validation_rows(facts),
            every=max(1, steps // _INIT_MEASUREMENTS),
        ),
        objective={"validation_probability": facts.options.rows.mask_probability},
    )


_RECIPES = {"classic": _classic, "tuned": _tuned}


def _adamw_lr_and_warmup(facts: _Facts) -> tuple[float, int]:
    lr, warmup_steps = facts.size.lr * family_of(facts.config).lr_factor, facts.size.warmup_steps
    if facts.trained:
        lr, warmup_steps = lr * _INIT_LR_FACTOR, min(warmup_steps, _INIT_MAX_WARMUP_STEPS)
    return round(lr, 10), warmup_steps


def _validation_rows(facts: _Facts) -> int:
    """They do not follow from the run's length, as its batch does, so that runs can be compared."""
    batch_size = facts.options.recipe.batch_size or facts.usual_batch_size
    return usual_validation_rows(batch_size, facts.seq_len)


def _row_length(
    corpora: Corpora, architecture: Architecture, model: str | None, most_cut: float
) -> int:
    """Text goes on in the next row, but an example is cut, so rows grow to hold the examples."""
    config, size, trained = architecture
    length = configs.default_seq_len(config, size)
    is_new_table = not trained and (not model or model in FAMILIES)
    longest = _LONGEST_GROWN_ROW if is_new_table else configs.longest_row(config) or length
    for corpus in corpora.members:
        if corpus.holds["examples"]:
            lengths = corpus.table(0, min(len(corpus), _EXAMPLES_LOOKED_AT)).lengths
            needed = np.quantile(lengths, 1 - most_cut) / (1 + bool(corpus.holds["pairs"]))
            while length <= needed and length < min(longest, _LONGEST_GROWN_ROW):
                length = min(2 * length, longest)
    return length


def usual_parts(
    model: str, size_name: str | None, seq_len: int | None
) -> tuple[dict[str, Any], Objective, DataSpec, OptimizerSpec]:
    """Return what decides the speed of a tuned run, where there is no corpus to go by."""
    config, size, _ = configs.choose_config(model, size_name, None, config_of)
    family = family_of(config)
    seq_len = seq_len or configs.default_seq_len(config, size)
    if model in FAMILIES:
        config.vocab_size, config.pad_token_id = size.vocab_size, 1
    configs.fit_positions(config, seq_len, None)
    objective = Masked(mask_probability=_MASK_PROBABILITY) if family.is_masked else NextToken()
    data = DataSpec(
        seq_len=seq_len,
        batch_size=max(1, size.tokens_per_step // seq_len),
        attention=PackedAttention(family.keeps_documents_apart, family.gap(config)),
    )
    optimizer = _muon(size.tokens_per_step, configs.depth_and_width(config)[1])
    return configs.config_to_dict(config), objective, data, optimizer


def default_steps(recipe: Recipe, corpora: Corpora, rows: int) -> int:
    """Return the length of a new run that was given none. `rows` make one pass."""
    if isinstance(recipe.start, Branch) and recipe.start.steps_left:
        return recipe.start.steps_left
    if recipe.learns_answers:
        return sheets.most_steps(recipe, rows)
    passes: float | None = CORPUS_LOSSES[recipe.objective.name].passes
    if not passes and recipe.start.init and recipe.name == "tuned":
        passes = _passes_from_init(corpora)
    steps = math.ceil((passes or 1) * rows / recipe.data.batch_size)
    return steps if passes else max(steps, _MIN_STEPS)


def _passes_from_init(corpora: Corpora) -> float:
    return max(1, min(_INIT_MAX_PASSES, _INIT_ENOUGH_TOKENS / corpora.tokens))


def _batch_size(tokens: float, seq_len: int, least_tokens: int) -> int:
    """Return the rows of a step, as a power of 2. Four times the tokens want twice the batch."""
    wanted = max(least_tokens, _BATCH_PER_ROOT_OF_TOKENS * math.sqrt(tokens))
    return 1 << max(0, round(math.log2(wanted / seq_len)))


def _held_out_from_init(init: str, corpora: Corpora) -> float:
    """Hold out enough documents to choose the best model by. `held_out` may make them fewer."""
    folder = find_run(init)
    source = Run(folder.path).read_state().recipe if folder else None
    if source and source.data.corpora[0].fingerprint == corpora.members[0].fingerprint:
        return source.validation.fraction
    documents = max(map(len, corpora.members))
    usual = usual_validation_fraction(documents)
    if documents * _INIT_MAX_HELD_OUT < 1:
        return usual
    return max(usual, min(_INIT_MAX_HELD_OUT, _INIT_HELD_OUT_DOCUMENTS / documents))


def default_packing(family: Family, corpora: Corpora, per_document: DocumentSettings) -> Packing:
    """`concat` splits documents between rows, which suits neither examples nor truncation."""
    truncates = bool(per_document.cut_field) or per_document.too_long == "cut"
    has_examples = any(corpus.holds["examples"] for corpus in corpora.members)
    if family.packing == "concat" and (truncates or has_examples):
        return "best-fit"
    return family.packing
