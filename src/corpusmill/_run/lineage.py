"""What a new run inherits from its source: the licence, the ancestor, and a way of embedding.

They go into the recipe, since the source may be gone or out of reach when the model is saved.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from msgspec.structs import replace

from corpusmill._base.errors import CorpusmillError
from corpusmill._run.card_files import LICENSE_KEYS, read_text, split_card
from corpusmill._run.embedder_files import read_embedding
from corpusmill._run.folder import CARD, Run, parent_of
from corpusmill._run.recipe import EmbedderSpec, Init, Recipe, Transfer


def with_lineage(recipe: Recipe) -> Recipe:
    """A licence in the source's card comes first, as its owner may have written it there."""
    start, parent = recipe.start, parent_of(recipe)
    assert isinstance(start, Init | Transfer)
    source = str(Run(parent).model) if parent else start.source
    earlier = Run(parent).read_state().recipe if parent else None
    metadata = _metadata_of(source)
    license = {key: metadata[key] for key in LICENSE_KEYS if isinstance(metadata.get(key), str)}
    ancestor = ""
    if earlier:
        if isinstance(origin := earlier.start.origin, Init | Transfer):
            ancestor, license = origin.ancestor or origin.source, license or origin.license
    elif "corpusmill" in str(metadata.get("tags")) and isinstance(metadata.get("base_model"), str):
        ancestor = metadata["base_model"]
    embedder = _embedder_of(recipe, source, earlier)
    start = replace(start, license=license, ancestor=ancestor, embedder=embedder)
    return replace(recipe, start=start)


def _embedder_of(recipe: Recipe, source: str, earlier: Recipe | None) -> EmbedderSpec | None:
    """Under another pooling, prompt or window, an embedder's layers find far less."""
    start = recipe.start
    has_new_tokens = isinstance(start, Transfer) and start.vocabulary == "replaced"
    if recipe.objective.name != "mlm" or not start.init or has_new_tokens:
        return None
    with suppress(CorpusmillError):  # A source with a further layer is no embedder without it.
        if found := read_embedding(source):
            return EmbedderSpec(found[0], min(found[1] or recipe.max_length, recipe.max_length))
    return earlier.embedder if earlier else None


def _metadata_of(source: str) -> dict[str, Any]:
    """Without a card or a connection, nothing is known."""
    with suppress(Exception):  # The Hub's errors share no base class.
        card = Path(source, CARD) if os.path.isabs(source) else Path(hf_hub_download(source, CARD))
        return split_card(read_text(card), CARD)[0]
    return {}
