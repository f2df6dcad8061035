from typing import Annotated, Literal

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import Settings, about, flag


class ShapeSettings(Settings, frozen=True, kw_only=True):
    """From a record to its text."""

    text_key: Annotated[
        str | None,
        about("The field or column that holds the text, such as meta.body. Found if obvious."),
    ] = None
    template: Annotated[
        str | None, about('Builds the text from several fields, such as "{title}\\n{body}".')
    ] = None
    hook: Annotated[
        str | None,
        about("module:function or file.py:function, called with each record to give its text."),
    ] = None
    ids_key: Annotated[
        str | None, about("The field that holds token ids, for data that is already tokenized.")
    ] = None
    normalize: Annotated[
        Literal["none", "NFC", "NFKC", "NFD", "NFKD"], about("Unicode normalization of the text.")
    ] = "none"
    ftfy: Annotated[bool, about("Mend garbled text with ftfy. This is slow.")] = False
    wikitext_detokenize: Annotated[
        bool, about("Undo WikiText's spaces around punctuation and its @-@ marks.")
    ] = False

    def __post_init__(self) -> None:
        ways = [flag(n) for n in ("text_key", "template", "hook", "ids_key") if getattr(self, n)]
        if len(ways) > 1:
            raise CorpusmillError(f"{' and '.join(ways)} each say what a document is. Give one.")
        if self.ids_key and (self.ftfy or self.wikitext_detokenize or self.normalize != "none"):
            raise CorpusmillError(
                "--ids-key gives no text to clean. Leave out the cleaning options."
            )
