"""Writing a run's model, finished or not, as a Hugging Face folder with its card."""

import shutil
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import explain_os_errors
from corpusmill._base.files import display_path, read_optional_json, remove_abandoned, write_json
from corpusmill._base.ownership import MODEL_MARKER, refuse_foreign, refuse_part_of_run
from corpusmill._device.devices import keeping_generators
from corpusmill._model.building import silence_transformers
from corpusmill._parallel.ranks import Ranks
from corpusmill._run.card_files import (
    CARD_FILES,
    copy_of_card,
    stamped,
    tell_of_users_card,
    write_card,
)
from corpusmill._run.model_folders import Checksums, is_weights, move_in, names_in, staging
from corpusmill._run.pretrained import RunModel, open_run
from corpusmill._run.saved_model import write_model


class ModelMarker(msgspec.Struct, omit_defaults=True):
    """Which run an export or a repository is of, and what its files were when they were written."""

    recipe_key: str
    files: Checksums
    # On the Hub, these two tell what the run's card was when it was sent.
    card_digest: str = ""
    card_metadata: dict[str, Any] = {}


def write_weights(folder: Path, source: RunModel, console: Console) -> int:
    """Write the model and its tokenizer, with the edits in run/model. Return their step."""
    tokenizer = source.tokenizer
    model, step, _ = source.load(console)
    assert step is not None
    write_model(folder, source.state, model, tokenizer, Ranks(), console)
    for name in source.edited_files:
        if not is_weights(name):
            shutil.copyfile(source.run.model / name, folder / name)
    return step


def _read_marker(path: Path) -> ModelMarker:
    """A marker may also be a list of names, and then any of those files may have been edited."""
    names = set(read_optional_json(path, list[str]) or ()).difference(CARD_FILES)
    return read_optional_json(path, ModelMarker) or ModelMarker("", dict.fromkeys(names, ""))


def export_model(name: str, out: str, console: Console) -> dict[str, Any]:
    """Write the folder, in place of an earlier export there. Return what `--json` prints."""
    folder = Path(out).expanduser().absolute()
    marker = folder / MODEL_MARKER
    with explain_os_errors(folder), silence_transformers(), keeping_generators():
        source = open_run(name)
        refuse_part_of_run(folder)
        refuse_foreign(folder, MODEL_MARKER, "an exported model")
        remove_abandoned(folder.glob("*.tmp"))
        earlier, key = _read_marker(marker), source.state.key

        def store(files: Checksums) -> None:
            write_json(marker, ModelMarker(key, files))

        with staging(folder / MODEL_MARKER) as new:
            step = write_weights(new, source, console)
            files = sorted([*CARD_FILES, *names_in(new)])
            move_in(new, folder, earlier.files, store, step, console, earlier.recipe_key == key)
        # With a stamp of its own, the copy follows the run's card until it is edited itself.
        card = stamped(copy_of_card(source.run, source.state, step, folder.name, console))
        if not write_card(folder, card, source.run, step):
            tell_of_users_card(folder, console)
    replaced = ", in place of another run's" if earlier.recipe_key not in ("", key) else ""
    console.say(f"Wrote the model of step {step:,} to {display_path(folder)}{replaced}.")
    return {"out": str(folder), "format": "hf", "step": step, "files": files}
