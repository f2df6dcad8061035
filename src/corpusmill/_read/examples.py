"""The usual field names of chats, preference pairs, and prompts with their completions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from corpusmill._base.errors import CorpusmillError

MESSAGES = ("messages", "conversations", "conversation")
IMAGES = ("image", "images")


class ExampleLayout(NamedTuple):
    kind: str
    keys: tuple[str, ...]


# A record may fit several, as a preference pair that also has `messages`. The first counts.
LAYOUTS = (
    ExampleLayout("pair", ("chosen", "rejected")),
    *(ExampleLayout("chat", (key,)) for key in MESSAGES),
    ExampleLayout("alpaca", ("instruction", "output")),
    ExampleLayout("alpaca", ("instruction", "response")),
    ExampleLayout("completion", ("prompt", "completion")),
    ExampleLayout("completion", ("prompt", "response")),
)


class ExamplesFoundError(CorpusmillError):
    """Records were read for one text and turn out to be examples. The caller starts again."""

    def __init__(self, message: str, options: dict[str, Any]) -> None:
        super().__init__(message)
        self.options = options


def options_for(values: dict[str, Sequence[Any]]) -> dict[str, Any] | None:
    """If fields with these loose names and sample values are examples, the options to read them."""
    if any(
        isinstance(first, dict) and {"role", "from"} & first.keys() for first in values.get("0", ())
    ):
        return {"examples": True}  # each record is a list of messages
    for layout in LAYOUTS:
        if all(key in values for key in layout.keys):
            first = values[layout.keys[0]]
            if layout.kind == "chat" and first and not any(map(_may_be_messages, first)):
                continue
            image = next((key for key in IMAGES if key in values), None)
            return {"examples": True, "image_key": image if layout.kind == "chat" else None}
    return None


def _may_be_messages(value: Any) -> bool:
    if isinstance(value, str):
        return value.lstrip().startswith("[")
    return not isinstance(value, list) or any(isinstance(item, dict) for item in value)
