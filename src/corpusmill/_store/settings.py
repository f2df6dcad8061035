"""The options of `cache prune`."""

from typing import Annotated

from corpusmill._base.settings import BYTES, SECONDS, Options, Settings, about


class PruneSettings(Settings, frozen=True, kw_only=True):
    # A docstring here would become a title in `--help`.
    older_than: Annotated[
        float | None,
        about("Also delete corpora not used for this long, such as 30d.", quantity=SECONDS),
    ] = None
    max_size: Annotated[
        int | None,
        about(
            "Also delete the corpora used longest ago until this much is left, such as 50GB.",
            quantity=BYTES,
        ),
    ] = None
    dry_run: Annotated[bool, about("Say what would be deleted, and delete nothing.")] = False


class PruneOptions(Options, frozen=True, kw_only=True):
    prune: PruneSettings
