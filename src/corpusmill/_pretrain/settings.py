"""The options of `pretrain`: those of `train`, `tokenizer`, `prepare`, `curate` and `eval`."""

from typing import Annotated

from corpusmill._base.settings import Options, Part, Settings, about, changed
from corpusmill._curate.settings import CurateSettings
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.settings import TokenizeSettings
from corpusmill._train.settings import TrainOptions
from corpusmill._vocabulary.settings import VocabularySettings

# The vocabulary's --language serves for both.
_Curate = Annotated[CurateSettings, Part(without=("language",))]


class ScoringSettings(Settings, frozen=True, kw_only=True):
    """Scoring the finished model."""

    text: Annotated[
        tuple[str, ...],
        about(
            "Text to keep out of training, and to score as `eval` does.",
            is_path=True,
        ),
    ] = ()
    pairs: Annotated[
        tuple[str, ...],
        about("Minimal pairs, likewise.", is_path=True),
    ] = ()

    @property
    def files(self) -> tuple[str, ...]:
        return self.text + self.pairs


class PretrainOptions(TrainOptions, frozen=True, kw_only=True):
    """All the options of `pretrain`."""

    vocabulary: VocabularySettings
    tokenize: TokenizeSettings
    job: Annotated[JobSettings, Part(without=("out",))]  # The corpus lies inside the run.
    shape: ShapeSettings
    read: ReadSettings
    curate: _Curate
    scoring: ScoringSettings


class SourceOptions(Options, frozen=True, kw_only=True):
    """The options that decide the tokenizer and the corpus. A run keeps those of its first call."""

    vocabulary: VocabularySettings
    tokenize: Annotated[TokenizeSettings, Part(without=("engine",))]
    shape: ShapeSettings
    read: ReadSettings
    curate: _Curate
    scoring: ScoringSettings


def choices_of(options: PretrainOptions | SourceOptions) -> CurateSettings:
    """Add to the choices of `curate` the corpus's language, and the files that are scored."""
    language = options.vocabulary.language
    exclude = tuple(dict.fromkeys(options.curate.exclude + options.scoring.files))
    return changed(options.curate, language=(language,) if language else (), exclude=exclude)
