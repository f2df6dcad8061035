from typing import Annotated

from corpusmill._base.settings import Settings, about


class PruneSettings(Settings, frozen=True, kw_only=True):
    older_than: Annotated[
        str | None, about("Also delete corpora not used for this long, such as 30d.")
    ] = None
    max_size: Annotated[
        str | int | None,
        about("Also delete the corpora used longest ago until this much is left, such as 50GB."),
    ] = None
    dry_run: Annotated[bool, about("Say what would be deleted, and delete nothing.")] = False
