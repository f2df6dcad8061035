"""`finetune --task embed`: the job, from its pairs to a model that is judged beside its start."""

import math
from collections.abc import Generator
from typing import Any

import torch

from corpusmill._base.console import SilentConsole
from corpusmill._base.files import display_path
from corpusmill._base.units import plural
from corpusmill._finetune import defaults, spec
from corpusmill._finetune.job import TuningJob
from corpusmill._finetune.pair_files import read_pair_files
from corpusmill._finetune.pair_loader import PairLoader
from corpusmill._finetune.settings import FinetuneOptions
from corpusmill._model.families import Batch
from corpusmill._model.forward import autocast
from corpusmill._model.inference import limit_kernel_caches
from corpusmill._parallel.shards import count_parameters
from corpusmill._run.metrics import INITIAL, read_metrics
from corpusmill._run.pretrained import Pretrained, RunModel, open_pretrained
from corpusmill._run.recipe import Embed, Recipe, public_name
from corpusmill._search.scoring import Retrieval, SearchJudge, load_start
from corpusmill._tasks.embedder import Embedder, Splitter
from corpusmill._tasks.rows import refuse_unknown_text
from corpusmill._tasks.scorecard import Scorecard
from corpusmill._train.call import Call
from corpusmill._train.evaluators import Evaluator, Validator
from corpusmill._train.step import Trainer

_CPU = torch.device("cpu")
_MEASUREMENTS = 4


class EmbedJob(TuningJob):
    task: Embed

    def __init__(self, call: Call, model: str, file: str, options: FinetuneOptions) -> None:
        limit_kernel_caches()
        run, state, tuning = call.run, call.state, options.tuning
        kept = spec.kept_recipe(model, run, state, options, call.console)
        # A wrong name is to show before the file is read.
        start: Recipe | Pretrained = kept or open_pretrained(model)
        self._files = files = read_pair_files(file, kept, call, options)
        train = files.known.train
        if isinstance(start, Recipe):
            assert isinstance(start.objective, Embed)
            recipe, task = start, start.objective
            tokenizer = spec.stored_tokenizer(run, state) or open_pretrained(model).tokenizer
            self._splitter = Splitter(tokenizer, task.embedding, task.max_length)
            self._loader = PairLoader(train, self._splitter, recipe.data.batch_size, recipe.seed)
        else:
            tokenizer = start.tokenizer
            task = defaults.new_embed_task(start, files.cleaned.files, tuning)
            self._splitter = Splitter(tokenizer, task.embedding, task.max_length)
            some = [pair.labels[0] for pair in train[:: math.ceil(len(train) / 100)]]
            name = files.cleaned.files.data.name
            refuse_unknown_text(self._splitter.unknown_share(some), model, name)
            batch_size = defaults.pairs_in_a_batch(len(train), tuning)
            self._loader = PairLoader(train, self._splitter, batch_size, tuning.seed)
            recipe = defaults.new_embed_recipe(
                start, task, self._loader, files.cleaned.fingerprint, files.fraction, tuning
            )
        steps, tokens = self._loader.steps_per_epoch, sum(self._loader.lengths)
        super().__init__(call, recipe, tokenizer, files.cleaned, files.known, steps, tokens)

    def start(self, trainer: Trainer) -> None:
        """The start is needed again at the end, and is then known by its key."""
        super().start(trainer)
        source = open_pretrained(self._init)
        self.call.state.init_digest = Embedder.load(source, _CPU, SilentConsole(), "fp32").key

    @property
    def _init(self) -> str:
        assert self.recipe.start.init
        return self.recipe.start.init

    def announce(self, trainer: Trainer) -> None:
        recipe, task, known, console = self.recipe, self.task, self.known, self.call.console
        embedding = task.embedding
        prompts = ""
        if embedding.prompts:
            prompts = f", prompts {embedding.query_prompt!r} and {embedding.passage_prompt!r}"
        console.say(
            f"{self.cleaned.files.data.name}: {plural(len(known.train), 'pair')} to train on and "
            f"{len(known.validation):,} held out.\n"
            f"{recipe.model.name}: {count_parameters(trainer.model):,} parameters, "
            f"{embedding.pooling} pooling{prompts}, {trainer.micro_batcher.execution.describe()}.\n"
            f"{plural(task.epochs, 'epoch')} of {plural(self.steps_per_epoch, 'step')} of "
            f"{plural(recipe.data.batch_size, 'pair')}, at a learning rate of "
            f"{recipe.schedule.lr:g}."
        )
        self.cleaned.announce(console)
        if self._loader.long_passages:
            console.say(
                f"{plural(self._loader.long_passages, 'passage')} have over {task.max_length:,} "
                "tokens. Each query is trained on the part that shares most of its words."
            )

    def batches(self, after: int, last: int) -> Generator[Batch, None, None]:
        return self._loader.batches(after, last)

    def validator(self) -> Validator:
        pairs = self._files.held_out
        measures = [_HeldOutRanks(pairs, self._splitter, self.task.scale)] if pairs else []
        return _EvenlySpaced(measures, 0, "val_mrr")

    def _was_start_better(self, step: int) -> bool:
        lines = {line["step"]: line for line in read_metrics(self.call.run)}
        first, own = lines.get(1, {}), lines.get(step, {})
        return bool(first.get(f"{INITIAL}val_mrr", 0) > own.get("val_mrr", 1))

    def step_to_deliver(self, best_step: int) -> int:
        """The model that the run began as competes too, if it is still there."""
        if self._was_start_better(best_step) and load_start(self.call.state, _CPU):
            return 0
        return super().step_to_deliver(best_step)

    def score(self, source: RunModel, device: torch.device) -> tuple[Scorecard, int]:
        pairs, console = self._files.test or self._files.held_out, self.call.console
        embedder = Embedder.load(source, device, console)
        assert pairs
        assert embedder.step is not None
        card = SearchJudge(console).scorecard(str(source.run), embedder, pairs, source)
        return card, embedder.step

    def outcome(self, card: Scorecard, step: int) -> tuple[dict[str, Any], str]:
        start, where = public_name(self._init), display_path(self.call.run.model)
        facts = {"best_step": step, "improved": bool(step) and card.beats_start}
        if not step:
            return facts | {"status": "worse"}, (
                f"Training made it worse on the held-out pairs, so {where} has the weights of "
                f"{start} as they were. Try a lower --lr, or more pairs."
            )
        if card.is_worse_than_start or (not card.start and self._was_start_better(step)):
            scored = card.file if card.start else "the held-out pairs"
            return facts | {"status": "worse"}, (
                f"Training made it worse on {scored}. Use {start} as it was, and not {where}."
            )
        return facts, f"The model of step {step:,} of {self.call.state.steps:,} is in {where}."


class _EvenlySpaced(Validator):
    """Goes by the run's present length, which a budget moves."""

    def is_due(self, step: int, steps: int) -> bool:
        return step % math.ceil(steps / _MEASUREMENTS) == 0 or step == steps


class _HeldOutRanks(Evaluator):
    def __init__(self, pairs: Retrieval, splitter: Splitter, scale: float) -> None:
        self._pairs, self._splitter, self._scale = pairs, splitter, scale

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        with autocast(trainer.device, trainer.precision):
            embedder = Embedder(trainer.model, self._splitter)
            vectors = self._pairs.embed(embedder, SilentConsole())
        found = self._pairs.by_cosine(vectors, self._scale)
        return {f"val_{key}": found[key].value for key in ("loss", "mrr", "recall_at_1")}
