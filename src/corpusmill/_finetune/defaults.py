"""The recipe of a new fine-tuning run. docs/recipes.md states these rules."""

import copy
import math
from typing import Any, cast

from msgspec.structs import replace

from corpusmill._base.errors import CorpusmillError
from corpusmill._finetune.pair_loader import PairLoader
from corpusmill._finetune.settings import TuningSettings
from corpusmill._model import configs
from corpusmill._model.families import family_of
from corpusmill._model.heads import has_head
from corpusmill._model.sizes import nearest_size
from corpusmill._run.lineage import with_lineage
from corpusmill._run.pretrained import Pretrained
from corpusmill._run.recipe import (
    CorpusEntry,
    DataSpec,
    Embed,
    ModelSpec,
    NewHead,
    Objective,
    OptimizerSpec,
    Recipe,
    ScheduleSpec,
    Task,
    ValidationSpec,
    absolute_if_local,
)
from corpusmill._tasks.embedder import embedding_of
from corpusmill._tasks.files import TaskFiles
from corpusmill._tasks.predicting import LONGEST_ROW
from corpusmill._tasks.rows import Row
from corpusmill._tasks.rules import TaskRules
from corpusmill._tokenize.tokenizer import Tokenizer

_BASE_WIDTH, _BASE_LR = 768, 5e-5
_HEAD_LR_SCALE = 10.0
_WEIGHT_DECAY = 0.01
_WARMUP_SHARE = 0.1
_NARROW_WIDTH = 256  # A model up to this width knows little, and needs more passes.
# Such a classifier or embedder learns most by its token vectors, as counting words does. At a rate
# that moves those, its layers would learn the examples by heart first.
_NARROW_LR_FACTOR, _NARROW_TABLE_SCALE = 0.2, 100
_MAX_EPOCHS, _MAX_PAIR_EPOCHS = 30, 10
_LONGEST_WINDOW = 512
_MANY_ROWS = 2000
_MAX_HELD_OUT = 2000
_LARGE_EMBEDDINGS = 50_000_000  # Such a table would take most of the optimizer's time and memory.


def new_task(
    source: Pretrained, kind: type[TaskRules], files: TaskFiles, tuning: TuningSettings
) -> Task:
    """Its epochs are still to be chosen, once its rows are known."""
    return kind.objective(
        text_keys=list(files.data.columns.text_keys),
        label_key=files.data.columns.label_key,
        epochs=0,
        max_length=_max_length(source, tuning),
        **kind.fields_for(files, has_bias=family_of(source.config).is_masked),
    )


def _max_length(source: Pretrained, tuning: TuningSettings) -> int:
    known = source.seq_len
    if tuning.seq_len and known and tuning.seq_len > known:
        raise CorpusmillError(
            f"{source.described} knows rows of {known:,} tokens, too few for --seq-len "
            f"{tuning.seq_len}. Lower that, or leave it out."
        )
    return tuning.seq_len or min(known or LONGEST_ROW, LONGEST_ROW)


def validation_fraction(
    files: TaskFiles, tuning: TuningSettings, most: int = _MAX_HELD_OUT
) -> float:
    if tuning.validation_fraction is not None:
        return tuning.validation_fraction
    return 0.0 if files.validation else min(0.1, most / len(files.data.examples))


def usual_lr(width: int) -> float:
    """Give BERT-base its usual rate, and a model of half its width nearly three times as much."""
    return float(f"{_BASE_LR * (_BASE_WIDTH / width) ** 1.5:.1e}")


def _rates(width: int, given: float | None, is_narrow: bool) -> tuple[float, float]:
    """Return the learning rate, and how many times as much the token vectors get."""
    if not is_narrow:
        return given or usual_lr(width), 1.0
    gentle = float(f"{_NARROW_LR_FACTOR * usual_lr(width):.1e}")
    lr = given or gentle
    return lr, max(1, round(_NARROW_TABLE_SCALE * min(1, gentle / lr)))


def usual_epochs(width: int, steps_per_epoch: int, least_steps: int = 0) -> int:
    """Take a few passes, and more where they would be too few steps to learn from."""
    epochs, steps = (8, 600) if width <= _NARROW_WIDTH else (3, 150)
    return min(max(epochs, math.ceil(max(steps, least_steps) / steps_per_epoch)), _MAX_EPOCHS)


def new_recipe(
    source: Pretrained,
    tokenizer: Tokenizer,
    files: TaskFiles,
    fingerprint: str,
    rows: list[Row],
    rules: TaskRules,
    tuning: TuningSettings,
) -> Recipe:
    config = _task_config(source, tokenizer, rules, tuning.dropout)
    width, lengths = config.hidden_size, [len(row.ids) for row in rows]
    batch_size = tuning.batch_size or (32 if len(rows) >= _MANY_ROWS else 16)
    steps_per_epoch = math.ceil(len(rows) / batch_size)
    epochs = tuning.epochs or usual_epochs(width, steps_per_epoch, rules.least_steps)
    is_narrow = width <= _NARROW_WIDTH and rules.objective.head == "classify"
    lr, table_scale = _rates(width, tuning.lr, is_narrow)
    # A classifier's first token has been trained already.
    pools = is_narrow and family_of(config).can_add_pooling_layer and not source.config.problem_type
    if pools:
        config = configs.with_depth(config, config.num_hidden_layers + 1)
    return _recipe(
        source,
        config,
        tuning,
        task=replace(rules.task, epochs=epochs),
        data=_data(tokenizer, fingerprint, lengths, batch_size),
        optimizer=OptimizerSpec(
            name="adamw-fast-head",
            weight_decay=_WEIGHT_DECAY,
            lr_scale=_HEAD_LR_SCALE,
            table_scale=table_scale,
        ),
        schedule=ScheduleSpec(
            name="linear", lr=lr, warmup_steps=math.ceil(_WARMUP_SHARE * epochs * steps_per_epoch)
        ),
        fraction=validation_fraction(files, tuning),
        adds_pooling_layer=pools,
    )


def new_embed_task(source: Pretrained, files: TaskFiles, tuning: TuningSettings) -> Embed:
    """Its epochs are still to be chosen, once its batches are known."""
    embedding, length = embedding_of(source)
    keys = list(files.data.columns.text_keys)
    return Embed(
        labels=[],
        text_keys=keys,
        label_key="",
        epochs=0,
        max_length=_max_length(source, tuning) if tuning.seq_len else min(length, _LONGEST_WINDOW),
        embedding=embedding,
        negatives=max(len(pair.labels) for pair in files.data.examples) - 1,
    )


def pairs_in_a_batch(pairs: int, tuning: TuningSettings) -> int:
    if tuning.batch_size == 1:
        raise CorpusmillError("A pair's negatives are the batch's other pairs. Raise --batch-size.")
    return min(pairs, tuning.batch_size or (64 if pairs >= _MANY_ROWS else 32))


def new_embed_recipe(
    source: Pretrained,
    task: Embed,
    loader: PairLoader,
    fingerprint: str,
    fraction: float,
    tuning: TuningSettings,
) -> Recipe:
    config = _body_config(source, tuning.dropout)
    width = config.hidden_size
    lr, table_scale = _rates(width, tuning.lr, width <= _NARROW_WIDTH)
    least_epochs, least_steps = (2, 300) if width <= _NARROW_WIDTH else (1, 60)
    enough = math.ceil(least_steps / loader.steps_per_epoch)
    epochs = tuning.epochs or min(max(least_epochs, enough), _MAX_PAIR_EPOCHS)
    # A budget may end the run at any time, so the rate is soon at its peak and stays there.
    warmup_steps = math.ceil(min(10, _WARMUP_SHARE * epochs * loader.steps_per_epoch))
    return _recipe(
        source,
        config,
        tuning,
        task=replace(task, epochs=epochs),
        data=_data(source.tokenizer, fingerprint, loader.lengths, loader.batch_size),
        optimizer=OptimizerSpec(
            name="adamw-fast-head", weight_decay=_WEIGHT_DECAY, table_scale=table_scale
        ),
        schedule=ScheduleSpec(name="long-decay", lr=lr, warmup_steps=warmup_steps),
        fraction=fraction,
    )


def _data(tokenizer: Tokenizer, fingerprint: str, lengths: list[int], batch_size: int) -> DataSpec:
    return DataSpec(
        corpora=[CorpusEntry(fingerprint)],
        tokenizer=tokenizer.info.identity,
        seq_len=max(lengths),
        batch_size=batch_size,
        unpadded_length=math.ceil(sum(lengths) / len(lengths)),
    )


def _recipe(
    source: Pretrained,
    config: Any,
    tuning: TuningSettings,
    *,
    task: Task,
    data: DataSpec,
    optimizer: OptimizerSpec,
    schedule: ScheduleSpec,
    fraction: float,
    adds_pooling_layer: bool = False,
) -> Recipe:
    width = config.hidden_size
    recipe = Recipe(
        name="classic",
        seed=tuning.seed,
        model=ModelSpec(
            name=source.name,
            digest=source.version,
            size=nearest_size(width).name,
            config=configs.config_to_dict(config),
            dropout=tuning.dropout,
        ),
        start=NewHead(
            init=absolute_if_local(source.name),
            init_type=config.model_type,
            freezes_embeddings=config.vocab_size * width > _LARGE_EMBEDDINGS,
            adds_pooling_layer=adds_pooling_layer,
        ),
        data=data,
        objective=cast(Objective, task),
        optimizer=optimizer,
        schedule=schedule,
        validation=ValidationSpec(fraction=fraction),
    )
    return with_lineage(recipe)


def _body_config(source: Pretrained, dropout: float | None) -> Any:
    config = copy.deepcopy(source.config)
    config.update(family_of(config).task_config())
    config.architectures = None
    config.dtype = "float32"
    if dropout is not None:
        configs.set_dropout(config, dropout)
    return config


def _task_config(
    source: Pretrained,
    tokenizer: Tokenizer,
    rules: TaskRules,
    dropout: float | None,
) -> Any:
    config = _body_config(source, dropout)
    family, head, labels = family_of(config), rules.objective.head, rules.labels
    if not has_head(config, head):
        raise CorpusmillError(
            f"{source.described} is a {config.model_type}, which transformers cannot make "
            f"{head}. Name another, such as a BERT."
        )
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: id for id, label in enumerate(labels)}
    config.problem_type = rules.problem_type
    if not family.is_masked:  # A causal classifier reads the last token that is not padding.
        config.pad_token_id = tokenizer.info.pad
    return config
