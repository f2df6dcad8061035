"""run/model: an ordinary Hugging Face folder."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

from corpusmill._base.files import retrying, temporary_name
from corpusmill._encode.tokenizer import Tokenizer
from corpusmill._train.families import family_of
from corpusmill._train.run import Finished, Record, Run


def _checksum(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return retrying(read)


def is_whole(run: Run, record: Record) -> bool:
    return record.finished is not None and all(
        (run.model / name).is_file() and _checksum(run.model / name) == checksum
        for name, checksum in record.finished.files.items()
    )


def write_model(folder: Path, model: Any, tokenizer: Tokenizer, seq_len: int) -> None:
    family = family_of(model.config)
    family.finish(model)
    tokenizer = tokenizer.for_prompts() if family.objective == "causal" else tokenizer
    model.save_pretrained(folder)
    config = tokenizer.config | {"model_max_length": seq_len}
    Tokenizer(tokenizer.info, tokenizer.json, config).save(folder)


def finish(run: Run, record: Record, model: Any, tokenizer: Tokenizer) -> None:
    assert record.recipe
    new, old = temporary_name(run.model), temporary_name(run.model)
    try:
        write_model(new, model, tokenizer, record.recipe.seq_len)
        files = {path.name: _checksum(path) for path in sorted(new.iterdir())}
        if run.model.exists():
            run.model.rename(old)
        new.rename(run.model)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)
    record.finished = Finished(record.steps, files)
    run.save(record)
