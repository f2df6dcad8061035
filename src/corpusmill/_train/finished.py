"""run/model: an ordinary Hugging Face folder."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from corpusmill._base.console import Console
from corpusmill._base.files import retry, temporary_name
from corpusmill._tokenize.hard_strings import hard_strings
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train import accelerators
from corpusmill._train.chatting import chat_of, stops_of
from corpusmill._train.families import family_of
from corpusmill._train.ranks import Ranks
from corpusmill._train.recipe import Recipe
from corpusmill._train.run import Finished, Run, RunState
from corpusmill._train.shards import move, weights
from corpusmill._train.weight_files import write_weights


def _checksum(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return retry(read)


def is_whole(run: Run, record: RunState) -> bool:
    """Whether model/ is the end of the run as it is now planned, and undamaged."""
    if record.finished is None or record.finished.steps != record.steps:
        return False
    files = record.finished.files
    return all((run.model / n).is_file() and _checksum(run.model / n) == files[n] for n in files)


def write_model(
    folder: Path, model: Any, tokenizer: Tokenizer, record: RunState, console: Console, ranks: Ranks
) -> None:
    """All ranks call this, and the first one writes."""
    family, recipe = family_of(model.config), record.recipe
    assert recipe
    if (chat := chat_of(record, tokenizer)) and family.objective == "causal":
        model.generation_config.eos_token_id = stops_of(chat, tokenizer)
    family.finish(model, recipe.init_type)
    if accelerators.compiles(model.device):
        move(model, torch.device("cpu"))
    if any(shard.cut for _, shard in weights(model)):
        write_weights(folder, model, ranks)
    else:
        ranks.led(lambda: model.save_pretrained(folder))
    ranks.led(lambda: _write_tokenizer(folder, model, tokenizer, recipe, console))


def _write_tokenizer(
    folder: Path, model: Any, tokenizer: Tokenizer, recipe: Recipe, console: Console
) -> None:
    family = family_of(model.config)
    tokenizer = tokenizer.for_prompts() if family.objective == "causal" else tokenizer
    config = tokenizer.config | {"model_max_length": recipe.seq_len}
    Tokenizer(tokenizer.info, tokenizer.json, config).save(folder)
    if not family.model_type and not _loads_as_it_is(folder, tokenizer):
        console.warn(
            f"for a {model.config.model_type}, AutoTokenizer rebuilds the tokenizer and gives "
            "other ids than the model was trained on. Load it with PreTrainedTokenizerFast."
        )


def _loads_as_it_is(folder: Path, tokenizer: Tokenizer) -> bool:
    texts = [text.decode() for text in hard_strings(())]
    ours = tokenizers.Tokenizer.from_buffer(tokenizer.json).encode_batch(texts)
    try:
        auto = transformers.AutoTokenizer.from_pretrained(folder)
    except Exception:  # a model's own class may fail on a tokenizer of another kind in any way
        return False
    return bool(auto(texts)["input_ids"] == [encoding.ids for encoding in ours])


def finish(
    run: Run, record: RunState, model: Any, tokenizer: Tokenizer, console: Console, ranks: Ranks
) -> None:
    new, old = temporary_name(run.model), temporary_name(run.model)

    def put_in_place() -> None:
        files = {path.name: _checksum(path) for path in sorted(new.iterdir())}
        if run.model.exists():
            run.model.rename(old)
        new.rename(run.model)
        record.finished = Finished(record.steps, files)
        run.save(record)

    try:
        write_model(new, model, tokenizer, record, console, ranks)
        ranks.led(put_in_place)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)
