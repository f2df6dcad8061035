"""The options of `sample` and `chat`."""

from typing import Annotated

from msgspec import Meta

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import Options, Part, PositiveInt, Settings, about
from corpusmill._read.settings import ReadSettings


class WritingSettings(Settings, frozen=True, kw_only=True):
    """Generation."""

    tokens: Annotated[
        PositiveInt | None,
        about("The most new tokens. By default 100, or 1,000 for a field or in `chat`."),
    ] = None
    temperature: Annotated[
        Annotated[float, Meta(ge=0)] | None,
        about("0 is greedy decoding. By default 0.8, or 0 for a learnt sheet."),
    ] = None
    top_k: Annotated[PositiveInt, about("Sample from the N likeliest tokens.")] = 40
    top_p: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        about("Nucleus sampling's probability, such as 0.9."),
    ] = None
    repetition_penalty: Annotated[
        Annotated[float, Meta(gt=0, le=100)] | None,
        about("Above 1, such as 1.2, repeated tokens get less likely."),
    ] = None
    seed: Annotated[int, about("Seeds the sampling.")] = 0
    no_chat: Annotated[bool, about("Continue the prompt without a chat template.")] = False
    system: Annotated[str | None, about("A chat's system message.")] = None
    device: Annotated[str, about("auto, cpu, cuda, cuda:1 or mps.")] = "auto"


class RecordSettings(Settings, frozen=True, kw_only=True):
    """Records in place of a prompt."""

    field: Annotated[
        tuple[str, ...],
        about("NAME=TEXT for a field of the model's template."),
    ] = ()
    input: Annotated[str | None, about("A table of prompts or fields.", is_path=True)] = None
    out: Annotated[
        str | None,
        about("A .csv, .xlsx or .jsonl file for the results.", is_local=True),
    ] = None
    text_key: Annotated[str | None, about("The prompt's column. Detected if obvious.")] = None
    batch_size: Annotated[PositiveInt, about("Records at a time.")] = 16

    def check(self) -> None:
        if bool(self.input) != bool(self.out):
            raise CorpusmillError("--input and --out go together. Give both.")
        if self.input and self.field:
            raise CorpusmillError("--field and --input each give the fields. Give one.")
        for given in self.field:
            if "=" not in given:
                raise CorpusmillError(f"--field {given:.60} must be NAME=TEXT.")


class SampleOptions(Options, frozen=True, kw_only=True):
    """All the options of `sample`."""

    writing: WritingSettings
    records: RecordSettings
    read: Annotated[
        ReadSettings,
        Part(only=("format", "encoding", "delimiter", "quoting", "no_header", "document_per")),
    ]


class ChatOptions(Options, frozen=True, kw_only=True):
    """All the options of `chat`."""

    writing: WritingSettings
