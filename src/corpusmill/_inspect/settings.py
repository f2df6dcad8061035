"""The options of `show`."""

from typing import Annotated, Literal

from corpusmill._base.settings import Options, Settings, about
from corpusmill._rows.settings import DocumentSettings, RowSettings


class ShowSettings(Settings, frozen=True, kw_only=True):
    """Printing rows."""

    row: Annotated[int, about("The first row, from 0.")] = 0
    rows: Annotated[int, about("How many rows.", ge=0)] = 2
    color: Annotated[
        Literal["auto", "always", "never"],
        about("Without colour, trained text is «in these quotes»."),
    ] = "auto"


class ShowOptions(Options, frozen=True, kw_only=True):
    show: ShowSettings
    rows: RowSettings
    per_document: DocumentSettings
