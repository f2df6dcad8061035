"""What a repository on the Hub holds already, and how much of that a run may replace.

`publish` uploads a marker with the run's key and the checksums of its files. A repository that
was published without one is known by its card.
"""

import json
from pathlib import Path
from typing import Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_bytes, read_optional_json
from corpusmill._base.hashing import digest
from corpusmill._base.ownership import MODEL_MARKER
from corpusmill._base.units import first_few
from corpusmill._export.hf import ModelMarker
from corpusmill._run.card_files import CARD_FILES, read_text, split_card
from corpusmill._run.folder import CARD
from corpusmill._run.model_folders import Checksums, checksum, is_weights, may_be_a_model

# These rows of a card stay the same as a run trains on.
_LASTING_ROWS = (
    *("Architecture", "Started from", "Adapters", "Batch", "Seed"),
    *("Corpus fingerprint", "Examples", "Labels"),
)
_SAME_START = 20  # A line that begins with so many characters of one of ours is a version of it.


class Repository:
    """A repository at its newest commit. Its small files are fetched into `downloads`."""

    def __init__(self, api: Any, name: str, downloads: Path) -> None:
        self._api, self.name, self._downloads = api, name, downloads
        info = api.model_info(name, files_metadata=True)
        self.is_private, self.commit = info.private, info.sha
        self._files = {file.rfilename: file for file in info.siblings or ()}
        self._card = read_text(self._fetch(CARD)) if CARD in self._files else ""

    def _fetch(self, name: str) -> Path:
        options = {"revision": self.commit, "cache_dir": self._downloads}
        return Path(self._api.hf_hub_download(self.name, name, **options))

    def _checksum(self, name: str) -> str:
        large = self._files[name].lfs
        return str(large.sha256) if large else checksum(self._fetch(name))

    def claim(self, folder: Path, fresh: ModelMarker, card: str, edited: list[str]) -> ModelMarker:
        """Return what the run has written here. Refuse a repository that holds another model.

        `folder` has the `fresh` files, of which the user has `edited` some in the run.
        """
        if MODEL_MARKER in self._files:
            marker = read_optional_json(self._fetch(MODEL_MARKER), ModelMarker)
            if marker and marker.recipe_key == fresh.recipe_key:
                return marker
        elif self._has_card_of_run(card):
            files = self._guess_written(folder, fresh.files, edited)
            return ModelMarker(fresh.recipe_key, files, card_metadata=fresh.card_metadata)
        # A repository that was made in the browser has at most a licence, in its card's metadata.
        taken = [name for name in self._files if name in fresh.files or may_be_a_model(name)]
        if self._card_parts()[1].strip():
            taken.append(CARD)
        if taken:
            raise self._refusal(f"holds another model ({first_few(sorted(taken))})")
        return ModelMarker(fresh.recipe_key, {})

    def _refusal(self, cause: str) -> CorpusmillError:
        return CorpusmillError(
            f"{self.name} {cause}, so nothing was uploaded. Name another repository, or first "
            f"delete that one: hf repos delete {self.name}"
        )

    def _card_parts(self) -> tuple[dict[str, Any], str]:
        return split_card(self._card, f"{CARD} in {self.name}")

    def _has_card_of_run(self, card: str) -> bool:
        def lasting(text: str) -> list[str]:
            starts = tuple(f"| {name} |" for name in _LASTING_ROWS)
            return sorted(line for line in text.split("\n") if line.startswith(starts))

        if rows := lasting(card):
            return rows == lasting(self._card)
        return bool(self._card) and self._card_parts()[1] == split_card(card, CARD)[1]

    def _guess_written(self, folder: Path, fresh: Checksums, edited: list[str]) -> Checksums:
        """Within a run only the weights change, so any other difference was made on the Hub."""

        def settings(path: Path) -> Any:
            return json.loads(read_bytes(path)) | {"transformers_version": None}

        def is_ours(name: str) -> bool:
            if is_weights(name) or name in (*CARD_FILES, *edited):
                return True
            return name in fresh and settings(self._fetch(name)) == settings(folder / name)

        return fresh | {name: self._checksum(name) for name in filter(is_ours, self._files)}

    def _has_only_our_lines(self, card: str) -> bool:
        starts = {line[:_SAME_START] for line in card.split("\n")}
        lines = self._card_parts()[1].split("\n")
        return all(line[:_SAME_START] in starts or line.startswith("|") for line in lines)

    def changed_files(self, earlier: ModelMarker, fresh: Checksums) -> list[str]:
        """List the files that were edited on the Hub, which stay. Refuse the user's own weights."""
        changed = [
            name
            for name in sorted(self._files.keys() & {*earlier.files, *fresh} - {CARD})
            if self._checksum(name) not in (earlier.files.get(name), fresh.get(name))
        ]
        if weights := list(filter(is_weights, changed)):
            raise self._refusal(f"has weights that this run did not upload ({first_few(weights)})")
        return changed

    def stale_files(self, earlier: ModelMarker, fresh: Checksums) -> list[str]:
        """List the files that the run has written here, and no longer has."""
        return sorted((earlier.files.keys() & self._files.keys()) - {*fresh, CARD})

    def card(self, earlier: ModelMarker, fresh: str) -> tuple[dict[str, Any], str | None]:
        """Return the card's metadata, and its text if that was edited on the Hub."""
        metadata, text = self._card_parts()
        if earlier.card_digest:
            is_ours = text_digest(text) == earlier.card_digest
        else:
            is_ours = self._has_only_our_lines(fresh)
        return metadata, text if text.strip() and not is_ours else None


def text_digest(text: str) -> str:
    return digest(text.encode(errors="surrogateescape").split())
