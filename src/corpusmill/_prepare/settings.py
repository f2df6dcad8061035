"""The options of `prepare` and `explain`."""

from typing import Annotated, Literal

from corpusmill._base.settings import BYTES, Options, PositiveInt, Settings, about
from corpusmill._base.units import MB
from corpusmill._read.settings import ReadSettings
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.settings import TokenizeSettings


class JobSettings(Settings, frozen=True, kw_only=True):
    """Workers, memory and reuse. None of it changes the documents of a corpus."""

    out: Annotated[
        str | None,
        about(
            "The corpus folder or URL. By default under $CORPUSMILL_CACHE.",
            is_path=True,
        ),
    ] = None
    on_error: Annotated[
        Literal["stop", "skip"], about("Stop at a bad record, or list it and go on.")
    ] = "stop"
    workers: Annotated[
        PositiveInt | None,
        about("Processes. By default one a core, as --memory allows."),
    ] = None
    memory: Annotated[
        int | None,
        about(
            "For all processes together. By default a quarter of the machine's.",
            quantity=BYTES,
        ),
    ] = None
    ray: Annotated[
        str | None,
        about("A Ray cluster's address, auto, or local to start one."),
    ] = None
    trust_sizes: Annotated[
        bool, about("Take files of unchanged size as unchanged, as after remounting a drive.")
    ] = False
    chunk_size: Annotated[
        int,
        about("A chunk holds one to three times this much text.", quantity=BYTES),
    ] = 16 * MB


class PrepareOptions(Options, frozen=True, kw_only=True):
    tokenize: TokenizeSettings
    job: JobSettings
    shape: ShapeSettings
    read: ReadSettings
