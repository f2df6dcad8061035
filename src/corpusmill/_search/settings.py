"""The options of `search`."""

from typing import Annotated

from corpusmill._base.settings import Options, Part, PositiveInt, Settings, about
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._shape.settings import ShapeSettings


class SearchSettings(Settings, frozen=True, kw_only=True):
    """Searching."""

    top: Annotated[PositiveInt, about("How many records to give.")] = 5
    device: Annotated[str, about("auto, cpu, cuda, cuda:1 or mps.")] = "auto"


class SearchOptions(Options, frozen=True, kw_only=True):
    """All the options of `search`."""

    search: SearchSettings
    shape: Annotated[ShapeSettings, Part(only=("text_key", "template"))]
    read: ReadSettings
    job: Annotated[JobSettings, Part(only=("on_error",))]
