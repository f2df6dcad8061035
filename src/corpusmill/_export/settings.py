from typing import Annotated, Literal

from msgspec import Meta

from corpusmill._base.settings import Settings, about
from corpusmill._rows.settings import ROW_SETTINGS

Format = Literal["hdf5", "megatron", "parquet", "nanogpt", "llmc", "sagemaker"]


class ExportSettings(Settings, frozen=True, kw_only=True):
    """The export."""

    format: Annotated[Format, about("Whose layout to write.")]
    out: Annotated[str, about("The folder. An earlier export there is replaced.")]
    shuffle: Annotated[bool, about("Write in the training order of --seed.")] = False
    validation_fraction: Annotated[
        Annotated[float, Meta(ge=0, lt=1)] | None,
        about("The share of documents held out. By default none; 1% for nanogpt and llmc."),
    ] = None
    shard_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        about("About how many tokens a file holds. megatron and nanogpt have one file."),
    ] = None
    workers: Annotated[
        Annotated[int, Meta(ge=1)] | None, about("Files written at once. By default one a core.")
    ] = None


EXPORT_SETTINGS = (ExportSettings, *ROW_SETTINGS)
