"""--transfer: what of a trained model fits a new run, and how that is trained on.

docs/recipes.md states these rules, and benchmarks/README.md has the measurements.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.units import plural
from corpusmill._model import configs
from corpusmill._model.configs import Architecture
from corpusmill._model.families import FAMILIES, Family, family_of
from corpusmill._model.sizes import size_named
from corpusmill._run.folder import TEMPLATE_KEY, parent_of
from corpusmill._run.lineage import with_lineage
from corpusmill._run.pretrained import (
    Pretrained,
    RunModel,
    Weights,
    config_of,
    open_to_train,
)
from corpusmill._run.recipe import Fresh, OptimizerSpec, Recipe, Transfer, absolute_if_local
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train.settings import RecipeSettings
from corpusmill._vocabulary.matching import Matcher

# Layers fit another configuration of their architecture if these values are the same.
_LAYER_SHAPE = (
    *("model_type", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("intermediate_size", "n_inner", "hidden_dim", "embedding_size", "type_vocab_size"),
)
_SOURCES_OWN = ("architectures", "auto_map", "id2label", "label2id", "problem_type", TEMPLATE_KEY)

# Such a model is large for its run, and the usual measurements could take half of the time.
_VALIDATION_TOKENS, _TRAINED_PER_MEASURED = 1 << 14, 3
_WEIGHT_DECAY = 0.01
_WIDEST_AT_FULL_RATE = 768
_MASK_PROBABILITY = 0.3  # A head that has much to learn gets twice the usual targets.


class _Rates(NamedTuple):
    """The peak learning rates of a model's parts."""

    layers: float
    head: float
    table: float
    frozen_warmups: int  # The trained layers wait for so many times the steps of the warm-up.


_WHOLE = _Rates(layers=5e-5, head=5e-5, table=5e-5, frozen_warmups=0)
# XLM-R's lowest layers learnt faster at 3e-4 than at 5e-5, and were as good at topics and tags.
_OTHER_DEPTH = _Rates(layers=2e-4, head=1e-3, table=2e-4, frozen_warmups=1)
# Such a source was trained for something else, which predicting tokens wears away.
_NO_HEAD = _Rates(layers=2e-5, head=1e-3, table=2e-5, frozen_warmups=4)
# DistilGPT2 learnt a new tokenizer faster at these rates than at a third of them or less.
_NEW_TOKENS = _Rates(layers=6e-4, head=3e-3, table=5e-3, frozen_warmups=0)


def open_source(name: str) -> Pretrained:
    """Refuse, from its configuration alone, what is no language model."""
    source = open_to_train(name, "--transfer")
    try:
        family_of(source.config)
    except CorpusmillError:
        raise CorpusmillError(
            f"{source.described} is a {source.config.model_type}, which is neither a causal nor a "
            "masked language model. Name one of those, such as FacebookAI/xlm-roberta-base."
        ) from None
    return source


def tokenizer_of(source: Pretrained) -> Tokenizer:
    try:
        return source.tokenizer
    except CorpusmillError as error:
        if isinstance(source, RunModel):
            raise
        raise CorpusmillError(
            f"{source.described} has no tokenizer that loads, so nothing tells which token each of "
            f"its vectors stands for. Save its tokenizer into its folder. {error}"
        ) from None


def weights_of(source: Pretrained) -> Weights:
    """They stay mapped from their files, so only those that are taken are read."""
    return source.load(SilentConsole(), keep_dtype=True)


def check_source(name: str) -> None:
    source = open_source(name)
    tokenizer_of(source)
    weights_of(source)


def choose_config(given: RecipeSettings, size_name: str | None) -> Architecture:
    """Return a model that has the source's layers if the options allow it, and else a fresh one."""
    assert given.transfer
    source = open_source(given.transfer).config
    layers, width = configs.depth_and_width(source)
    if given.model and given.model not in FAMILIES:
        own = configs.choose_config(given.model, size_name, None, config_of)
        names = _LAYER_SHAPE + ("max_position_embeddings",) * family_of(source).is_generic
        fits = all(getattr(own.config, n, None) == getattr(source, n, None) for n in names)
        return own._replace(trained=given.transfer if fits else None)
    size = size_named(size_name or f"{layers}x{width}", any_width=True)
    config = _for_layers(source, FAMILIES.get(given.model or "")) if size.width == width else None
    if not config:
        family = FAMILIES[given.model] if given.model else _nearest_family(source)
        return configs.of_family(family, size_named(size_name or "small"))
    defaults = configs.size_of(config)._replace(name=size.name)
    values = configs.config_to_dict(config)
    config = configs.config_from_dict({n: x for n, x in values.items() if n not in _SOURCES_OWN})
    config = configs.with_depth(config, size.layers)
    configs.set_dropout(config, 0.0)  # On a CPU it would take most of the time.
    return Architecture(config, defaults, given.transfer)


def takes_layers(given: RecipeSettings) -> bool:
    return bool(given.transfer and choose_config(given, given.size).trained)


def _for_layers(source: Any, family: Family | None) -> Any:
    """Return a configuration of this family that can have the source's layers, or None."""
    if source.get_text_config() is not source:  # Its other parts know the tokens by their ids.
        raise CorpusmillError(
            f"A {source.model_type} is more than a language model, so --transfer cannot take its "
            "layers. Use --init; or give --model and --size, to take its token vectors."
        )
    if not family or family.model_type == source.model_type:
        return source
    config = configs.grown_config(source, family)
    if config and not family.has_long_rows:
        longest = configs.longest_row(source) or 0
        config.max_position_embeddings = family.positions_needed(config, longest)
    return config


def _nearest_family(source: Any) -> Family:
    """Only the families with a class here can be built in any size."""
    family = family_of(source)
    return FAMILIES["bert" if family.is_masked else "llama"] if family.is_generic else family


def with_transfer(
    recipe: Recipe, given: RecipeSettings, tokenizer: Tokenizer, console: Console
) -> Recipe:
    """Put the start into a new recipe, with the rates that suit it."""
    assert given.transfer
    assert isinstance(recipe.start, Fresh)
    source, trained = open_source(given.transfer), takes_layers(given)
    depth = configs.depth_and_width(source.config)[0]
    layers = configs.depth_and_width(configs.config_from_dict(recipe.model.config))[0]
    relation, loaded = Matcher(tokenizer, tokenizer_of(source)).relation(), weights_of(source)
    start = Transfer(
        source=absolute_if_local(given.transfer),
        source_type=source.config.model_type,
        source_layers=depth,
        layers=min(layers, depth) if trained else 0,
        has_head=trained and not loaded.missing and bool(loaded.model.get_output_embeddings()),
        vocabulary=relation,
        counted_tokens=recipe.start.counted_tokens,
    )
    recipe = with_lineage(replace(recipe, start=start))
    # Documents are held out by their ids, so under other ids the source may have learnt them.
    has_seen_validation = trained and bool(parent_of(recipe)) and relation != "kept"
    if has_seen_validation:
        console.say(
            f"If {display_path(start.source)} has trained on this text, the validation loss is too "
            "good: under another tokenizer, other documents are held out. Use `eval --text`."
        )
    is_usable = start.has_head and relation != "replaced" and layers <= depth
    competes = is_usable and not has_seen_validation
    recipe = replace(recipe, validation=replace(recipe.validation, start_competes=competes))
    if not trained or recipe.name == "classic":
        return recipe
    data, validation = recipe.data, recipe.validation
    rows = max(1, _VALIDATION_TOKENS // data.seq_len)
    every = max(validation.every or 1, _TRAINED_PER_MEASURED * rows // data.batch_size)
    validation = replace(validation, rows=min(rows, validation.rows or rows), every=every)
    return _with_rates(replace(recipe, validation=validation), start, given)


def _with_rates(recipe: Recipe, start: Transfer, given: RecipeSettings) -> Recipe:
    config = configs.config_from_dict(recipe.model.config)
    layers, width = configs.depth_and_width(config)
    factor = min(1, _WIDEST_AT_FULL_RATE / width)
    if start.vocabulary == "replaced":
        rates, factor = _NEW_TOKENS, factor * family_of(config).lr_factor
    elif not start.has_head:
        rates = _NO_HEAD
    else:
        rates = _WHOLE if layers == start.source_layers else _OTHER_DEPTH
    lr = given.lr or float(f"{factor * rates.layers:.2g}")

    def scale(rate: float) -> float:
        """A low --lr slows the other parts too. A high one speeds them only once it passes them."""
        return round(min(rate / rates.layers, max(1, factor * rate / lr)), 1)

    optimizer = OptimizerSpec(
        name="adamw-transfer",
        weight_decay=_WEIGHT_DECAY,
        lr_scale=scale(rates.head),
        table_scale=scale(rates.table),
        trained_layers=start.layers,
        frozen_steps=rates.frozen_warmups * (given.warmup_steps or recipe.schedule.warmup_steps),
    )
    masking = {} if rates is _WHOLE else {"mask_probability": _MASK_PROBABILITY}
    return replace(recipe, optimizer=optimizer).with_options({"lr": lr} | masking)


def describe(start: Transfer, pieces: Sequence[Sequence[int]], frozen_steps: int) -> Iterator[str]:
    yield f"Taken from {display_path(start.source)}: {start.taken()}."
    counts = Counter(min(len(own), 2) for own in pieces)
    if counts[1] < len(pieces):
        yield (
            f"Of the {len(pieces):,} tokens it has {counts[1]:,}, writes {counts[2]:,} in several "
            f"pieces, and cannot write {counts[0]:,}."
        )
    if frozen_steps:
        yield f"Its layers are frozen for {plural(frozen_steps, 'step')}, while the head learns."
    if frozen_steps and not start.has_head:
        yield (
            "Then they learn slowly, to keep what makes them good for `finetune`. To fill in masks "
            "well after a short run, take a source that has a head."
        )
