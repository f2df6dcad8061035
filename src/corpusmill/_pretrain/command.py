"""`pretrain`: a tokenizer, a corpus and training in one run folder, each done only once."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._parallel.ranks import Ranks
from corpusmill._pretrain import scoring
from corpusmill._pretrain.corpus_builder import CorpusBuilder, Helpers
from corpusmill._pretrain.settings import (
    PretrainOptions,
)
from corpusmill._read.sources import Inputs
from corpusmill._run.commands import Invocation
from corpusmill._store.folder import CorpusFolder
from corpusmill._train.call import open_call
from corpusmill._train.command import train_in
from corpusmill._train.shortage import TextShortageError


def pretrain(
    inputs: Inputs,
    options: PretrainOptions,
    console: Console,
    began: float,
    helpers: Helpers,
    send_corpus: Callable[[Ranks, CorpusFolder], None] = lambda ranks, corpus: None,
) -> dict[str, Any]:
    """Make the corpus on rank 0, unless the run has it, and train on all ranks.

    `send_corpus` copies it to machines that have no disk in common with rank 0.
    """
    test_sets = scoring.eval_options(options)
    invocation = Invocation("pretrain", {"inputs": inputs}, options, bool(helpers.functions))
    with open_call(options.call, console, began, invocation=invocation) as call:
        ranks, console = call.ranks, call.console
        builder = CorpusBuilder(inputs, options, call, helpers)

        def train_on_what_there_is() -> dict[str, Any]:
            folders = [builder.corpus]
            if ranks.on_rank0(builder.is_curated):
                folders.append(builder.selection)
            for folder in folders:
                send_corpus(ranks, folder)
                _require_on_all_ranks(folder, ranks)
            call.read_state()
            share = ranks.on_rank0(builder.share)
            return train_in(call, folders[-1].path, options, helpers.callback, share)

        def train_on_all_ranks() -> dict[str, Any]:
            while True:
                try:
                    result = train_on_what_there_is()
                    break
                except TextShortageError as error:
                    shortage = error.with_traceback(None)
                gc.collect()  # The next trainer needs the memory of this one.
                torch.cuda.empty_cache()
                ranks.on_rank0(partial(builder.take_more, shortage))
            if test_sets and result["status"] == "finished":
                call.release()  # While it is scored, the run is finished and must look so.
                result |= ranks.on_rank0(lambda: scoring.score(builder.run, test_sets, console))
            return result

        if test_sets:
            ranks.on_rank0(lambda: scoring.check_files(test_sets))
        if ranks.on_rank0(lambda: builder.build_or_check(ranks)):
            try:
                return train_on_all_ranks()
            except DamagedError:
                ranks.on_rank0(builder.find_damage)
        # A drive has lost all of the corpus, or a part.
        ranks.on_rank0(builder.repair)
        return train_on_all_ranks()


def _require_on_all_ranks(corpus: CorpusFolder, ranks: Ranks) -> None:
    sees_corpus = ranks.all_gather(corpus.manifest.exists())
    if not all(sees_corpus):
        raise CorpusmillError(
            f"Rank {sees_corpus.index(False)} does not see {corpus}. Give `pretrain` an --out "
            "that all machines share, or copy that corpus to each and use `train`."
        )
