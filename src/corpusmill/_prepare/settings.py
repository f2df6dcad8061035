from typing import Annotated, Literal

from msgspec import Meta

from corpusmill._base.settings import TAKES_URL, Settings, about
from corpusmill._encode.settings import EncodeSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._shape.settings import ShapeSettings


class JobSettings(Settings, frozen=True, kw_only=True):
    """The job. None of it changes the documents of a corpus."""

    out: Annotated[
        str | None,
        about(
            "The corpus folder or URL. By default, a folder under $CORPUSMILL_CACHE.",
            extra=TAKES_URL,
        ),
    ] = None
    on_error: Annotated[
        Literal["stop", "skip"], about("Stop at a bad record, or count it, list it and go on.")
    ] = "stop"
    workers: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        about("Tokenizing processes. By default one a core, as far as --memory allows."),
    ] = None
    memory: Annotated[
        str | int | None,
        about("Memory for all processes together. By default a quarter of the machine's."),
    ] = None
    ray: Annotated[
        str | None,
        about("Spread the work over a Ray cluster: its address, auto, or local to start one."),
    ] = None
    trust_sizes: Annotated[
        bool, about("Take files of unchanged size as unchanged, as after mounting a drive again.")
    ] = False
    chunk_size: Annotated[
        str | int, about("The least text in a chunk. A chunk holds up to three times as much.")
    ] = "16MB"


PREPARE_SETTINGS = (EncodeSettings, JobSettings, ShapeSettings, ReadSettings)
