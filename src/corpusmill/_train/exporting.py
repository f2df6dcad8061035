"""Writing a run's model, finished or not, as a Hugging Face folder with its card."""

import shutil
from pathlib import Path
from typing import Any

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import explain_os_errors
from corpusmill._base.files import (
    display_path,
    read_optional_json,
    remove_abandoned,
    temporary_name,
    write_json,
)
from corpusmill._base.ownership import MODEL_MARKER, refuse_foreign
from corpusmill._model.building import silence_transformers
from corpusmill._parallel.ranks import Ranks
from corpusmill._train.card_files import card_of, copied_card, write_card
from corpusmill._train.pretrained import RunModel, open_run
from corpusmill._train.run import CARD
from corpusmill._train.saved_model import write_model
from corpusmill._train.settings import PublishSettings


def write_weights(folder: Path, source: RunModel, console: Console) -> int:
    """Write the model and its tokenizer. Return the step that they are of."""
    tokenizer = source.tokenizer
    model, step, _ = source.load(console)
    assert step
    write_model(folder, source.state, model, tokenizer, Ranks(), console)
    return step


def export_model(name: str, out: str, console: Console) -> dict[str, Any]:
    """Write the folder, in place of an earlier export there. Return what `--json` prints."""
    folder = Path(out).expanduser().absolute()
    marker = folder / MODEL_MARKER
    with explain_os_errors(folder), silence_transformers(), torch.random.fork_rng(devices=[]):
        source = open_run(name)
        refuse_foreign(folder, MODEL_MARKER, "an exported model")
        remove_abandoned(folder.glob("*.tmp"))
        staging = temporary_name(folder / "model")
        try:
            step = write_weights(staging, source, console)
            card = card_of(source.run, source.state, step, folder.name, PublishSettings())
            write_card(staging, copied_card(card, folder / CARD), source.run, step)
            files = sorted(path.name for path in staging.iterdir())
            # The marker lists our files, so that whatever a user has put beside them stays. All
            # the old ones go first, since a mix of old and new might load.
            earlier = read_optional_json(marker, list[str]) or []
            write_json(marker, sorted({*earlier, *files}))
            for path in folder.iterdir():
                if path.name in earlier and path.name != CARD:
                    path.unlink()
            for file in files:
                (staging / file).replace(folder / file)
            write_json(marker, files)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    console.say(f"Wrote the model of step {step:,} to {display_path(folder)}.")
    return {"out": str(folder), "format": "hf", "step": step, "files": files}
