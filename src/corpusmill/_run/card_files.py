"""Writing a run's card and its curves: into run/model, and beside a copy of the model."""

import re
from pathlib import Path
from typing import Any

import xxhash
import yaml

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_bytes, write_bytes
from corpusmill._run.card import model_card
from corpusmill._run.card_edits import updated, without_stamp
from corpusmill._run.folder import CARD, Run, RunState
from corpusmill._run.metrics import lines_up_to, plot_metrics, read_metrics
from corpusmill._run.results import results_up_to

_PLOT = "loss.svg"
CARD_FILES = (CARD, _PLOT)
_PLOT_STAMP = re.compile(rb"<!-- corpusmill (\w+) -->\n")
_PLOT_WITHOUT_STAMP = re.compile(rb'<svg [^>]* font-size="13" fill="#374151">.*</svg>\n')


def read_card(path: Path) -> str | None:
    if not path.is_file():
        return None
    return read_bytes(path).decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")


def card_of(run: Run, state: RunState, step: int, name: str) -> str:
    """Return the card of this step, with the user's edits. `name` is the model's in `pipeline`."""
    lines = lines_up_to(read_metrics(run), step)
    title = run.path.name if name == _own_name(run) else name.rpartition("/")[2]
    fresh = model_card(name, title, state, step, lines, results_up_to(run, step))
    return updated(read_card(run.model / CARD) or read_card(run.spare_card), fresh)


def _own_name(run: Run) -> str:
    return f"{run.path.name}/model"


def split_card(card: str, place: str) -> tuple[dict[str, Any], str]:
    """Return a card's metadata, and the text below that. `place` names it in an error."""
    head = re.match(r"\s*---\n(.*?\n)---(\n|\Z)", card, re.DOTALL)
    try:
        return (dict(yaml.safe_load(head[1]) or {}), card[head.end() :]) if head else ({}, card)
    except (yaml.YAMLError, TypeError, ValueError):
        raise CorpusmillError(
            f"The lines between the two --- of {place} are not YAML. Mend them."
        ) from None


def write_card(folder: Path, card: str, run: Run, step: int) -> None:
    if not _is_users_plot(folder / _PLOT):
        plot = plot_metrics(line for line in read_metrics(run) if line["step"] <= step or not step)
        write_bytes(folder / _PLOT, _stamped(plot))
    write_bytes(folder / CARD, card.encode(errors="surrogateescape"))


def _stamped(plot: bytes) -> bytes:
    return plot + f"<!-- corpusmill {xxhash.xxh3_64_hexdigest(plot)} -->\n".encode()


def _is_users_plot(path: Path) -> bool:
    plot = read_bytes(path) if path.is_file() else b""
    is_ours = plot == _stamped(_PLOT_STAMP.sub(b"", plot)) or _PLOT_WITHOUT_STAMP.fullmatch(plot)
    return b"</svg>" in plot and not is_ours


def copied_card(card: str, earlier_copy: Path) -> str:
    """A copy of a card may have edits of its own."""
    return updated(read_card(earlier_copy), without_stamp(card))


def refresh_card(run: Run, state: RunState) -> None:
    """Bring the card in run/model up to date, if that is the model of the run as it stands."""
    if state.finished and state.finished.steps == state.steps and run.model.is_dir():
        step = state.finished.step_of_weights
        card = card_of(run, state, step, _own_name(run))
        write_card(run.model, card, run, step)
        run.spare_card.unlink(missing_ok=True)
