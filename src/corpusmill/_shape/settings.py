"""The settings that decide which document a record becomes."""

from typing import Annotated, Literal

from msgspec import Meta

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import Settings, about, flag

# Each of these four chooses a shape. The fifth shape, examples, is chosen by any of its options.
_SHAPE_OPTIONS = ("text_key", "template", "hook", "ids_key")
_FIELD_OPTIONS = ("messages_key", "prompt_key", "completion_key", "chosen_key", "rejected_key")
_IMAGE_OPTIONS = ("image_key", "caption_key", "image_dir")
_EXAMPLE_OPTIONS = ("examples", "chat", "chat_template", *_FIELD_OPTIONS, *_IMAGE_OPTIONS)


class ShapeSettings(Settings, frozen=True, kw_only=True):
    """Fields, templates, chats and cleaning."""

    text_key: Annotated[
        str | None,
        about("The text's field or column, such as meta.body. Detected if obvious."),
    ] = None
    template: Annotated[
        str | None, about('Build the text from fields, as in "{title}\\n{body}".')
    ] = None
    train_on: Annotated[
        tuple[str, ...],
        about("Compute the loss only on this template field or role."),
    ] = ()
    examples: Annotated[
        bool,
        about(
            "The records are chats, preference pairs or completions. Detected unless they also "
            "have a field called text."
        ),
    ] = False
    chat: Annotated[bool, about("Treat each prompt and its answer as a chat.")] = False
    chat_template: Annotated[
        str | None,
        about("chatml, plain or a Jinja file, in place of the tokenizer's own.", is_path=True),
    ] = None
    messages_key: Annotated[str | None, about("The field with a chat's messages.")] = None
    prompt_key: Annotated[str | None, about("The prompt's field.")] = None
    completion_key: Annotated[str | None, about("The completion's field.")] = None
    chosen_key: Annotated[str | None, about("The better answer's field.")] = None
    rejected_key: Annotated[str | None, about("The worse answer's field.")] = None
    image_key: Annotated[str | None, about("The field with image paths.")] = None
    caption_key: Annotated[str | None, about("The caption's field.")] = None
    image_dir: Annotated[
        str | None,
        about("The images' folder; by default the first input's.", is_path=True),
    ] = None
    image_token: Annotated[str, about("An image's placeholder, added to the tokenizer.")] = (
        "<image>"
    )
    image_positions: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 20)], about("Positions that an image takes.")
    ] = 576
    hook: Annotated[
        str | None,
        about("module:function or file.py:function, which turns a record into text or spans."),
    ] = None
    hook_arg: Annotated[tuple[str, ...], about("name=value, passed to the hook as a string.")] = ()
    ids_key: Annotated[str | None, about("The field with token ids, for pretokenized data.")] = None
    keep_field: Annotated[
        tuple[str, ...],
        about("Store this field for `curate --where`."),
    ] = ()
    normalize: Annotated[
        Literal["none", "NFC", "NFKC", "NFD", "NFKD"], about("Unicode normalization.")
    ] = "none"
    ftfy: Annotated[bool, about("Repair garbled text with ftfy, which is slow.")] = False
    wikitext_detokenize: Annotated[
        bool, about("Undo WikiText's spaces around punctuation and its @-@ marks.")
    ] = False

    def _given(self, *names: str) -> list[str]:
        """Return the flags of those of these settings that are set."""
        return [flag(name) for name in names if getattr(self, name)]

    @property
    def has_images(self) -> bool:
        return bool(self._given(*_IMAGE_OPTIONS))

    @property
    def has_examples(self) -> bool:
        """Whether the options say that the records are chats, pairs, completions or captions."""
        if self._given(*_SHAPE_OPTIONS):
            return False
        return bool(self._given(*_EXAMPLE_OPTIONS, "train_on"))

    @property
    def hook_arguments(self) -> dict[str, str]:
        return dict(argument.split("=", 1) for argument in self.hook_arg)

    def __post_init__(self) -> None:
        shapes = self._given(*_SHAPE_OPTIONS)
        if not self.hook:  # A hook may return an example, so it can be combined with their options.
            shapes += self._given(*_EXAMPLE_OPTIONS)[:1]
        layouts = self._given("messages_key", "completion_key", "chosen_key", "caption_key")
        for conflicting in (shapes, layouts):
            if len(conflicting) > 1:
                raise CorpusmillError(
                    f"{' and '.join(conflicting)} each say what a document is. Give one."
                )
        one_text = self._given("text_key", "ids_key")
        if self.train_on and one_text:
            raise CorpusmillError(
                f"{one_text[0]} gives one text, so --train-on has nothing to choose. "
                "Use --template."
            )
        if self.ids_key and (self.ftfy or self.wikitext_detokenize or self.normalize != "none"):
            raise CorpusmillError(
                "--ids-key gives no text to clean. Leave out the cleaning options."
            )

    def check_hook_arguments(self) -> None:
        """This is no part of parsing, since a call that resumes a run may leave the hook out."""
        for argument in self.hook_arg:
            if not self.hook or "=" not in argument:
                raise CorpusmillError(f"--hook-arg {argument} must be name=value, beside a --hook.")
