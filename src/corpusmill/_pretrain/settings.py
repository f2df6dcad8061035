"""The options of `pretrain`: those of `train`, of training a tokenizer and of `prepare`."""

from typing import Annotated

from corpusmill._base.settings import Options, Part
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.settings import TokenizeSettings
from corpusmill._train.settings import TrainOptions
from corpusmill._vocabulary.settings import VocabularySettings


class PretrainOptions(TrainOptions, frozen=True, kw_only=True):
    """All the options of `pretrain`."""

    vocabulary: VocabularySettings
    tokenize: TokenizeSettings
    job: Annotated[JobSettings, Part(without=("out",))]  # The corpus lies inside the run.
    shape: ShapeSettings
    read: ReadSettings


class SourceOptions(Options, frozen=True, kw_only=True):
    """The options that decide the tokenizer and the corpus. A run keeps those of its first call."""

    vocabulary: VocabularySettings
    tokenize: Annotated[TokenizeSettings, Part(without=("engine",))]
    shape: ShapeSettings
    read: ReadSettings
