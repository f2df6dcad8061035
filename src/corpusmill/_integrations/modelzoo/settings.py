"""The options of `cerebras`. Every command imports this module, so it must stay light."""

from typing import Annotated

from corpusmill._base.settings import Options, Part, Settings, about
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._tokenize.settings import TokenizeSettings


class CerebrasSettings(Settings, frozen=True, kw_only=True):
    """Cerebras ModelZoo."""

    config: Annotated[
        str, about("A ModelZoo YAML file with setup, processing and dataset.", is_path=True)
    ]


class CerebrasOptions(Options, frozen=True, kw_only=True):
    """The configuration, and those options of `prepare` that ModelZoo has no key for."""

    cerebras: CerebrasSettings
    tokenize: Annotated[TokenizeSettings, Part(only=("special_tokens",))]
    job: Annotated[JobSettings, Part(only=("memory", "ray"))]
    read: Annotated[ReadSettings, Part(only=("max_record_size", "encoding"))]
