"""The options of `export`."""

from typing import Annotated, Literal

from corpusmill._base.settings import Options, Part, PositiveInt, Settings, about
from corpusmill._rows.settings import DocumentSettings, RowSettings

ExportFormat = Literal["hdf5", "megatron", "parquet", "nanogpt", "llmc", "sagemaker", "hf", "gguf"]
GgufType = Literal["f16", "q8_0", "f32"]


class ExportSettings(Settings, frozen=True, kw_only=True):
    """Exporting."""

    format: Annotated[ExportFormat, about("hf and gguf write a model, the others a corpus.")]
    out: Annotated[
        str,
        about("The folder, or a .gguf file. An earlier export there is replaced.", is_local=True),
    ]
    quantize: Annotated[
        GgufType, about("GGUF's weight type. q8_0 is about half the size of f16.")
    ] = "f16"
    shuffle: Annotated[bool, about("Write in the training order of --seed.")] = False
    shard_tokens: Annotated[
        PositiveInt | None,
        about("Approximate tokens in a file. megatron and nanogpt have one file."),
    ] = None
    workers: Annotated[
        PositiveInt | None, about("Files written at once. By default one a core.")
    ] = None


class ExportOptions(Options, frozen=True, kw_only=True):
    export: ExportSettings
    rows: Annotated[RowSettings, Part(own_default=("validation_fraction",))]
    per_document: DocumentSettings


class PublishSettings(Settings, frozen=True, kw_only=True):
    """Publishing."""

    private: Annotated[bool, about("Create a private repository.")] = False
    language: Annotated[str | None, about("The model card's languages, such as tr,en.")] = None
    license: Annotated[
        str | None,
        about("Its licence, such as apache-2.0. By default the base model's."),
    ] = None


class PublishOptions(Options, frozen=True, kw_only=True):
    """All the options of `publish`."""

    publish: PublishSettings
