"""The options of `prepare` and `explain`."""

from typing import Annotated, Literal

from corpusmill._base.settings import BYTES, Options, PositiveInt, Settings, about
from corpusmill._base.units import MB
from corpusmill._read.settings import ReadSettings
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.settings import TokenizeSettings


class JobSettings(Settings, frozen=True, kw_only=True):
    """The job. None of it changes the documents of a corpus."""

    out: Annotated[
        str | None,
        about(
            "The corpus folder or URL. By default, a folder under $CORPUSMILL_CACHE.",
            is_path=True,
        ),
    ] = None
    on_error: Annotated[
        Literal["stop", "skip"], about("Stop at a bad record, or count it, list it and go on.")
    ] = "stop"
    workers: Annotated[
        PositiveInt | None,
        about("Tokenizing processes. By default one a core, as far as --memory allows."),
    ] = None
    memory: Annotated[
        int | None,
        about(
            "Memory for all processes together. By default a quarter of the machine's.",
            quantity=BYTES,
        ),
    ] = None
    ray: Annotated[
        str | None,
        about("Spread the work over a Ray cluster: its address, auto, or local to start one."),
    ] = None
    trust_sizes: Annotated[
        bool, about("Take files of unchanged size as unchanged, as after mounting a drive again.")
    ] = False
    chunk_size: Annotated[
        int,
        about(
            "The least text in a chunk. A chunk holds up to three times as much.", quantity=BYTES
        ),
    ] = 16 * MB


class PrepareOptions(Options, frozen=True, kw_only=True):
    tokenize: TokenizeSettings
    job: JobSettings
    shape: ShapeSettings
    read: ReadSettings
