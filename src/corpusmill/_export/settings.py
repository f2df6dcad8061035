"""The options of `export`."""

from typing import Annotated, Literal

from corpusmill._base.settings import Options, Part, PositiveInt, Settings, about
from corpusmill._rows.settings import DocumentSettings, RowSettings

ExportFormat = Literal["hdf5", "megatron", "parquet", "nanogpt", "llmc", "sagemaker", "hf", "gguf"]


class ExportSettings(Settings, frozen=True, kw_only=True):
    """The export."""

    format: Annotated[
        ExportFormat, about("The trainer's format for a corpus; hf and gguf write a run's model.")
    ]
    out: Annotated[
        str,
        about("The folder, or a .gguf file. An earlier export there is replaced.", is_local=True),
    ]
    shuffle: Annotated[bool, about("Write in the training order of --seed.")] = False
    shard_tokens: Annotated[
        PositiveInt | None,
        about("About how many tokens a file holds. megatron and nanogpt have one file."),
    ] = None
    workers: Annotated[
        PositiveInt | None, about("Files written at once. By default one a core.")
    ] = None


class ExportOptions(Options, frozen=True, kw_only=True):
    export: ExportSettings
    rows: Annotated[RowSettings, Part(own_default=("validation_fraction",))]
    per_document: DocumentSettings
