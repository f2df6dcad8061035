"""A new run's recipe: the rules that fill in whatever its first call does not give.

docs/recipes.md states the rules, and benchmarks/README.md has the measurements.
"""

import math
from typing import Any, NamedTuple

import msgspec
import numpy as np

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.ownership import find_run
from corpusmill._base.settings import non_defaults
from corpusmill._model import configs, lora
from corpusmill._model.experts import router_loss_weight
from corpusmill._model.families import FAMILIES, Family, family_of
from corpusmill._model.sizes import Size
from corpusmill._rows.settings import DocumentSettings, Packing
from corpusmill._rows.subset import usual_validation_fraction
from corpusmill._run.data import Corpora, usual_validation_rows
from corpusmill._run.folder import Run
from corpusmill._run.pretrained import Pretrained, open_to_train
from corpusmill._run.recipe import (
    Lora,
    Preference,
    Recipe,
    Tuning,
    absolute_if_local,
    model_digest,
)
from corpusmill._run.settings import TrainOptions
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary
from corpusmill._train.objectives import OBJECTIVES, choose_objective, tokenizer_for

_WEIGHT_DECAY = 0.1
_MIN_STEPS = 100
_BEST_MARGIN = 0.02
# More passes gain little, and then do harm. A masked model predicts other tokens in each.
_USEFUL_PASSES, _USEFUL_MASKED_PASSES = 4, 26
# Rows grow up to this length, until all but this share of the examples fit into one.
_LONGEST_GROWN_ROW, _MOST_EXAMPLES_CUT, _EXAMPLES_LOOKED_AT = 2048, 0.05, 1 << 16

# The tuned recipe.
_LR = 4e-3  # This is for 2 layers of width 128.
_EMBEDDING_LR_SCALE = 2.5
_MASK_PROBABILITY = 0.3
_BATCH_PER_ROOT_OF_TOKENS = 1.45
_MIN_BATCH_TOKENS_PER_WIDTH = 8  # With fewer, Muon's own arithmetic would take over the step.
_WARMUP_STEPS_PER_LAYER = 10

# Trained weights want a gentler rate, and need little time to reach it.
_INIT_LR_FACTOR = 0.2
_INIT_MAX_WARMUP_STEPS = 50
# A small corpus gets more passes, is measured more often, and has more of it held out.
_INIT_MAX_PASSES, _INIT_ENOUGH_TOKENS = 3, 30_000_000
_INIT_MIN_BATCH_TOKENS = 1024
_INIT_MEASUREMENTS = 12
_INIT_HELD_OUT_DOCUMENTS, _INIT_MAX_HELD_OUT = 50, 0.1

# With the same alpha at every rank, one rate suits them all.
_LORA_ALPHA, _LORA_LR_FACTOR = 32.0, 5
_DPO_BETA, _DPO_LR_FACTOR, _DPO_BATCH = 0.1, 0.05, 16
_DPO_HELD_OUT_PAIRS, _DPO_MEASUREMENTS = 256, 4


class _Defaults(NamedTuple):
    """What the two recipes choose differently."""

    batch_size: int
    lr: float
    warmup_steps: int
    mask_probability: float
    validation_fraction: float
    optimizer: str = "adamw"
    schedule: str = "wsd"
    tuning: Tuning | None = None


def load_config(name: str, option: str) -> Any:
    """Load the configuration of a run, a folder or a Hub model."""
    if find_run(name):
        return open_to_train(name, option).config
    return configs.load_config(name, option)


def new_recipe(
    corpora: Corpora, options: TrainOptions, ranks: int, console: Console
) -> tuple[Recipe, Tokenizer]:
    """Fill in what suits the model and the corpus. `ranks` share out the rows of each step."""
    given, rows = options.recipe, options.rows
    config, size = configs.choose_config(given.model, given.size, given.init, load_config)
    family = family_of(config)
    has_pairs = all(corpus.holds["pairs"] for corpus in corpora.members)
    suits_dpo = has_pairs and given.init and not family.is_masked
    objective = choose_objective(config, rows.objective or ("dpo" if suits_dpo else None))
    check_adapting(options, config, objective)
    row_objective = OBJECTIVES[objective].row_objective
    tokenizer = tokenizer_for(corpora, objective, options.per_document)
    seq_len = options.seq_len or _row_length(corpora, config, size, options)
    # Under dpo, dropout would be noise in the margin.
    dropout = 0.0 if objective == "dpo" and given.dropout is None else given.dropout
    configs.fit_to_corpus(config, tokenizer.info, seq_len, given.init, dropout)
    has_new_tokens = bool(given.init and _new_tokens(open_to_train(given.init), tokenizer, console))

    defaults = _classic(corpora, options, family, size, seq_len)
    if given.recipe != "classic":
        defaults = _tuned(defaults, corpora, options, config, seq_len, ranks)
    examples, preference, adapters = non_defaults(options.per_document), None, None
    if objective == "dpo":
        defaults = _for_pairs(defaults, corpora, options, ranks)
        mean_length = corpora.tokens // sum(map(len, corpora.members))
        preference = Preference(beta=given.beta or _DPO_BETA, mean_length=mean_length)
        if "split_by" not in options.given:
            examples["split_by"] = "prompt"
    if given.lora:
        defaults = defaults._replace(lr=round(defaults.lr * _LORA_LR_FACTOR, 10))
        adapters = Lora(rank=given.lora, alpha=_LORA_ALPHA, trains_embeddings=has_new_tokens)
        if has_new_tokens:
            console.say(
                "The corpus has new tokens, so the embeddings are trained beside the adapters."
            )
    of_rows = defaults._asdict() | options.given_in(rows)
    model = given.model or family.name or config.model_type
    recipe = Recipe(
        fingerprint=corpora.members[0].fingerprint,
        mixture=corpora.entries() if len(corpora.members) > 1 else [],
        tokenizer=tokenizer.info.identity,
        model=model,
        model_digest=model_digest(model),
        size=size.name,
        init=given.init and absolute_if_local(given.init),
        init_type=given.init and load_config(given.init, "--init").model_type,
        config=configs.config_to_dict(config),
        dropout=given.dropout,
        objective=objective,
        rows_like=row_objective if row_objective != objective else None,
        seq_len=seq_len,
        packing=rows.packing or default_packing(family, corpora, options.per_document),
        mask_probability=of_rows["mask_probability"],
        whole_word_masking=rows.whole_word,
        examples=examples,
        needs_target=True,
        validation_fraction=of_rows["validation_fraction"],
        seed=rows.seed,
        batch_size=given.batch_size or defaults.batch_size,
        optimizer=defaults.optimizer,
        weight_decay=_WEIGHT_DECAY if given.weight_decay is None else given.weight_decay,
        schedule=defaults.schedule,
        lr=given.lr or defaults.lr,
        warmup_steps=given.warmup_steps or defaults.warmup_steps,
        tuning=defaults.tuning,
        lora=adapters,
        preference=preference,
        careful_cuts=True,
        validation_seed=0,
        best_margin=0.0 if given.init else _BEST_MARGIN,
        useful_passes=useful_passes(row_objective),
        router_loss_weight=router_loss_weight(config),
    )
    return recipe, tokenizer


def useful_passes(row_objective: str) -> int:
    return _USEFUL_MASKED_PASSES if row_objective == "mlm" else _USEFUL_PASSES


def _row_length(corpora: Corpora, config: Any, size: Size, options: TrainOptions) -> int:
    """Text goes on in the next row, but an example is cut, so rows grow to hold the examples."""
    length = configs.default_seq_len(config, size)
    is_new_table = options.recipe.model in FAMILIES and not options.recipe.init
    longest = _LONGEST_GROWN_ROW if is_new_table else configs.longest_row(config) or length
    for corpus in corpora.members:
        if corpus.holds["examples"]:
            lengths = corpus.table(0, min(len(corpus), _EXAMPLES_LOOKED_AT)).lengths
            needed = np.quantile(lengths, 1 - _MOST_EXAMPLES_CUT) / (
                1 + bool(corpus.holds["pairs"])
            )
            while length <= needed and length < min(longest, _LONGEST_GROWN_ROW):
                length = min(2 * length, longest)
    return length


def check_adapting(options: TrainOptions, config: Any, objective: str) -> None:
    """Refuse what --lora and dpo cannot go with, as far as that needs no corpus."""
    given = options.recipe
    for what in filter(None, (given.lora and "--lora", objective == "dpo" and "--objective dpo")):
        if not given.init or load_config(given.init, "--init").model_type != config.model_type:
            raise CorpusmillError(
                f"{what} adapts a trained model. Name one with --init, and leave out --model."
            )
    if given.lora:
        lora.require_peft()
    if given.beta and objective != "dpo":
        raise CorpusmillError("--beta is for --objective dpo. Leave it out.")


def _for_pairs(
    defaults: _Defaults, corpora: Corpora, options: TrainOptions, ranks: int
) -> _Defaults:
    """A row is one pair, however short, and there is one pass over them."""
    batch_size = options.recipe.batch_size or max(ranks, _DPO_BATCH)
    pairs, tuning = sum(map(len, corpora.members)), defaults.tuning
    steps = math.ceil((options.call.epochs or 1) * pairs / batch_size)
    if tuning:
        every = math.ceil(steps / _DPO_MEASUREMENTS)
        tuning = msgspec.structs.replace(
            tuning, validation_rows=_DPO_HELD_OUT_PAIRS, eval_every=every
        )
    return defaults._replace(
        batch_size=batch_size,
        lr=round(defaults.lr * _DPO_LR_FACTOR, 10),
        warmup_steps=max(1, min(_INIT_MAX_WARMUP_STEPS, steps // 10)),
        validation_fraction=min(_INIT_MAX_HELD_OUT, _DPO_HELD_OUT_PAIRS / pairs),
        tuning=tuning,
    )


def recipe_without_corpus(model: str, size_name: str | None, seq_len: int | None) -> Recipe:
    """Make a recipe whose steps take as long as a real run's. It is not fit to train by."""
    config, size = configs.choose_config(model, size_name, None, load_config)
    family = family_of(config)
    seq_len = seq_len or configs.default_seq_len(config, size)
    if model in FAMILIES:
        config.vocab_size, config.pad_token_id = size.vocab_size, 1
    configs.fit_positions(config, seq_len, None)
    return Recipe(
        fingerprint="",
        tokenizer="",
        model=model,
        model_digest="",
        size=size.name,
        init=None,
        init_type=None,
        config=configs.config_to_dict(config),
        dropout=None,
        objective=family.default_objective,
        seq_len=seq_len,
        packing=family.packing,
        mask_probability=_MASK_PROBABILITY,
        whole_word_masking=False,
        validation_fraction=0,
        seed=0,
        batch_size=max(1, size.tokens_per_step // seq_len),
        optimizer="muon",
        weight_decay=_WEIGHT_DECAY,
        lr=_LR,
        warmup_steps=1,
        tuning=Tuning(embedding_lr_scale=1, validation_mask_probability=0, validation_rows=0),
    )


def default_steps(recipe: Recipe, corpora: Corpora, rows: int) -> int:
    """Return the length of a new run that was given none. `rows` make one pass."""
    if recipe.branch and recipe.branch.steps_left:
        return recipe.branch.steps_left
    if recipe.preference:
        return math.ceil(rows / recipe.batch_size)
    if recipe.init and recipe.tuning:
        return math.ceil(_passes_from_init(corpora) * rows / recipe.batch_size)
    return max(math.ceil(rows / recipe.batch_size), _MIN_STEPS)


def _passes_from_init(corpora: Corpora) -> float:
    return max(1, min(_INIT_MAX_PASSES, _INIT_ENOUGH_TOKENS / corpora.tokens))


def _classic(
    corpora: Corpora, options: TrainOptions, family: Family, size: Size, seq_len: int
) -> _Defaults:
    lr, warmup_steps = size.lr * family.lr_factor, size.warmup_steps
    if options.recipe.init:
        lr, warmup_steps = lr * _INIT_LR_FACTOR, min(warmup_steps, _INIT_MAX_WARMUP_STEPS)
    return _Defaults(
        batch_size=max(1, size.tokens_per_step // seq_len),
        lr=round(lr, 10),
        warmup_steps=warmup_steps,
        mask_probability=options.rows.mask_probability,
        validation_fraction=usual_validation_fraction(max(map(len, corpora.members))),
    )


def _tuned(
    classic: _Defaults,
    corpora: Corpora,
    options: TrainOptions,
    config: Any,
    seq_len: int,
    ranks: int,
) -> _Defaults:
    """Nothing follows from the number of --steps, so that an extended run equals a longer one."""
    given, call, family = options.recipe, options.call, family_of(config)
    layers, width = configs.depth_and_width(config)
    passes = call.epochs or (_passes_from_init(corpora) if given.init else 1)
    tokens = call.tokens or passes * corpora.tokens
    tuning = Tuning(
        embedding_lr_scale=_EMBEDDING_LR_SCALE,
        # The rows and masks are the classic recipe's, so that the two losses can be compared.
        validation_mask_probability=classic.mask_probability,
        validation_rows=usual_validation_rows(given.batch_size or classic.batch_size, seq_len),
    )
    if given.init:
        batch_size = min(classic.batch_size, _batch_size(tokens, seq_len, _INIT_MIN_BATCH_TOKENS))
        batch_size = given.batch_size or max(ranks, batch_size)
        steps = math.ceil(tokens / (batch_size * seq_len))
        # The weights are not ours to choose, and most were trained with AdamW, so that stays.
        return classic._replace(
            batch_size=batch_size,
            warmup_steps=max(1, min(classic.warmup_steps, steps // 10)),
            validation_fraction=_held_out_from_init(given.init, corpora),
            schedule="long-decay",
            tuning=msgspec.structs.replace(
                tuning, eval_every=max(1, steps // _INIT_MEASUREMENTS), keeps_best=True
            ),
        )

    batch_size, warmup_steps = classic.batch_size, _WARMUP_STEPS_PER_LAYER * layers
    if not call.steps:
        suited = _batch_size(tokens, seq_len, _MIN_BATCH_TOKENS_PER_WIDTH * width)
        batch_size = given.batch_size or max(ranks, suited)
        warmup_steps = max(1, min(warmup_steps, int(tokens / (batch_size * seq_len) / 10)))
    lr = _LR * family.lr_factor * (128 / width) ** 0.5 * (2 / layers) ** 0.25
    return classic._replace(
        batch_size=batch_size,
        lr=float(f"{lr:.2g}"),
        warmup_steps=warmup_steps,
        mask_probability=_MASK_PROBABILITY if family.is_masked else classic.mask_probability,
        optimizer="muon",
        schedule="long-decay",
        tuning=tuning,
    )


def _batch_size(tokens: float, seq_len: int, least_tokens: int) -> int:
    """Return the rows of a step, as a power of 2. Four times the tokens want twice the batch."""
    wanted = max(least_tokens, _BATCH_PER_ROOT_OF_TOKENS * math.sqrt(tokens))
    return 1 << max(0, round(math.log2(wanted / seq_len)))


def _held_out_from_init(init: str, corpora: Corpora) -> float:
    """Hold out enough documents to choose the best model by. `held_out` may make them fewer."""
    folder = find_run(init)
    source = Run(folder.path).read_state().recipe if folder else None
    if source and source.fingerprint == corpora.members[0].fingerprint:
        return source.validation_fraction
    documents = max(map(len, corpora.members))
    usual = usual_validation_fraction(documents)
    if documents * _INIT_MAX_HELD_OUT < 1:
        return usual
    return max(usual, min(_INIT_MAX_HELD_OUT, _INIT_HELD_OUT_DOCUMENTS / documents))


def _new_tokens(init: Pretrained, tokenizer: Tokenizer, console: Console) -> int:
    """Count the tokens that --init lacks. Refuse one that was trained under another vocabulary."""
    try:
        old = vocabulary(msgspec.json.decode(init.tokenizer.json))
    except CorpusmillError:
        size, info = int(init.config.get_text_config().vocab_size), tokenizer.info
        if not info.vocab_size - len(info.added) <= size <= info.vocab_size:
            raise CorpusmillError(
                f"{init.described} has no tokenizer, and its {size:,} tokens cannot be the "
                f"corpus's {info.vocab_size:,} ({info.name}). Copy its tokenizer's files into "
                "its folder, and prepare the corpus with that as --tokenizer."
            ) from None
        console.warn(f"{init.described} has no tokenizer to compare with the corpus's tokenizer.")
        return info.vocab_size - size
    new = vocabulary(msgspec.json.decode(tokenizer.json))
    if any(new.get(token) != id for token, id in old.items()):
        raise CorpusmillError(
            f"{init.described} was trained with another tokenizer than the corpus's "
            f"({tokenizer.info.name}). Prepare the corpus with --tokenizer {init.name}."
        )
    return len(new) - len(old)


def default_packing(family: Family, corpora: Corpora, per_document: DocumentSettings) -> Packing:
    """`concat` splits documents between rows, which suits neither examples nor truncation."""
    truncates = bool(per_document.cut_field) or per_document.too_long == "cut"
    has_examples = any(corpus.holds["examples"] for corpus in corpora.members)
    if family.packing == "concat" and (truncates or has_examples):
        return "best-fit"
    return family.packing
