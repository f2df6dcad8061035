"""The options of `view`."""

from typing import Annotated

from msgspec import Meta

from corpusmill._base.settings import Options, Settings, about
from corpusmill._rows.settings import DocumentSettings, RowSettings


class ViewSettings(Settings, frozen=True, kw_only=True):
    """The viewer."""

    port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)] | None,
        about("By default the first free one from 8600."),
    ] = None
    host: Annotated[
        str,
        about("The address to listen on. Beyond this machine, it implies --token."),
    ] = "127.0.0.1"
    allow_host: Annotated[
        tuple[str, ...], about("Another host name, as behind a proxy. Implies --token.")
    ] = ()
    token: Annotated[bool, about("Require a random token in the address.")] = False
    no_browser: Annotated[bool, about("Only print the address.")] = False
    image_dir: Annotated[str | None, about("Where the images have moved.", is_path=True)] = None
    corpus: Annotated[
        tuple[str, ...],
        about("Where a run's corpus has moved.", is_path=True),
    ] = ()
    tokenizer: Annotated[
        str | None, about("For HDF5 files, if theirs cannot be found.", is_path=True)
    ] = None
    data_params: Annotated[
        str | None, about("For HDF5 files without data_params.json beside them.", is_path=True)
    ] = None


class ViewOptions(Options, frozen=True, kw_only=True):
    view: ViewSettings
    rows: RowSettings
    per_document: DocumentSettings
