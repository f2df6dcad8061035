"""The options of `cache prune`."""

from typing import Annotated

from corpusmill._base.settings import BYTES, SECONDS, Options, Settings, about


class PruneSettings(Settings, frozen=True, kw_only=True):
    """Pruning."""

    older_than: Annotated[
        float | None,
        about("Also delete corpora unused for this long, such as 30d.", quantity=SECONDS),
    ] = None
    max_size: Annotated[
        int | None,
        about(
            "Also delete the least recently used corpora, down to a size such as 50GB.",
            quantity=BYTES,
        ),
    ] = None
    dry_run: Annotated[bool, about("Only say what would be deleted.")] = False


class PruneOptions(Options, frozen=True, kw_only=True):
    prune: PruneSettings
