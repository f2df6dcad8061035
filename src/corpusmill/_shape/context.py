"""What a shape needs to know of the tokenizer and the machine."""

from dataclasses import dataclass

from corpusmill._encode.canonical import Json
from corpusmill._encode.tokenizer import TokenizerInfo
from corpusmill._shape.markers import Markers


@dataclass(frozen=True)
class Context:
    tokenizer: TokenizerInfo | None  # None while one is being trained
    config: Json  # its chat template and the names of its special tokens
    markers: Markers
    parse_special: bool = False
    image_dir: str = ""
