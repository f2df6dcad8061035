"""The usual layouts of a conversation, as one list of messages."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec

from corpusmill._read import fields
from corpusmill._shape import records
from corpusmill._shape.records import BadRecordError

Message = dict[str, Any]

ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "chatgpt": "assistant"}
ROLES |= {"bot": "assistant", "model": "assistant", "observation": "tool"}
ROLES |= dict.fromkeys(("function_call", "bing", "bard"), "assistant")
KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
_ROLE_KEYS, _TEXT_KEYS = ("role", "from", "speaker"), ("content", "value", "text")


class _Usual(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant"]
    content: str


_USUAL_LIST = list[_Usual]


def invalid(detail: str) -> BadRecordError:
    return BadRecordError("invalid-chat", f"{detail}. Mend the record")


def unpacked(value: Any) -> Any:
    """A CSV cell holds a list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        try:
            inner = records.parse(value.encode(errors="surrogatepass"))
        except BadRecordError:
            return value
        if inner and all(isinstance(m, dict) and any(k in m for k in _ROLE_KEYS) for m in inner):
            return inner
    return value


def messages_of(value: Any, key: str, clean: Callable[[str], str], image: str) -> list[Message]:
    """`image` stands for an image among a message's parts."""
    if not isinstance(value := unpacked(value), list):
        raise invalid(f"the field {key} is not a list of messages")
    try:
        usual = msgspec.convert(value, _USUAL_LIST)
    except msgspec.ValidationError:
        return [_message(item, key, clean, image) for item in value]
    return [{"role": message.role, "content": clean(message.content)} for message in usual]


def _message(item: Any, key: str, clean: Callable[[str], str], image: str) -> Message:
    if not isinstance(item, dict):
        raise invalid(f"a message in {key} is not an object with a role and its content")
    # Parquet gives every message every key, with null where it had none.
    rest = {name: value for name, value in item.items() if value is not None}
    role = next((rest.pop(name) for name in _ROLE_KEYS if name in rest), None)
    content = next((rest.pop(name) for name in _TEXT_KEYS if name in rest), None)
    if not isinstance(role, str):
        raise invalid(f"a message in {key} has no role (or from)")
    if not any(name in item for name in (*_TEXT_KEYS, "tool_calls", "function_call")):
        raise invalid(f"a message in {key} has no content (or value)")
    usual = role.strip().lower()
    role = ROLES.get(usual, usual if usual in KNOWN_ROLES else role)
    if isinstance(content, list):
        content = "".join(_part(part, key, image) for part in content)
    return {"role": role, "content": clean(records.as_text(content, f"{key}.content")), **rest}


def _part(part: Any, key: str, image: str) -> str:
    kind = part.get("type", "text") if isinstance(part, dict) else "text"
    if kind == "image" and image:
        return image
    if kind != "text":
        step = "Name the field with its path in --image-key" if kind == "image" else "Use a hook"
        raise BadRecordError("invalid-chat", f"a message in {key} holds {kind}, not text. {step}")
    return records.as_text(part.get("text") if isinstance(part, dict) else part, f"{key}.content")


def images_among(messages: Any) -> list[Any]:
    """What the parts of type image name, as in Qwen-VL's layout."""
    items = [m for m in messages if isinstance(m, dict)] if isinstance(messages, list) else []
    parts = (part for m in items if isinstance(m.get("content"), list) for part in m["content"])
    images = (part for part in parts if isinstance(part, dict) and part.get("type") == "image")
    return [part.get("image") or part.get("path") or {"path": None} for part in images]


def optional_text(record: Any, *keys: str) -> str:
    for key in keys:
        value = fields.lookup(record, key)
        if value is not fields.MISSING and (text := records.as_text(value, key)):
            return text
    return ""


def alpaca(record: Any, answer: str, clean: Callable[[str], str]) -> list[Message]:
    """The input follows the instruction after a blank line."""
    asked = (optional_text(record, "instruction"), optional_text(record, "input", "context"))
    history = fields.lookup(record, "history")
    turns = list(history) if isinstance(history, list) else []
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise invalid("the field history is not a list of pairs")
    turns.append(["\n\n".join(filter(None, asked)), records.field(record, answer)])
    return [
        {"role": role, "content": clean(records.as_text(text, name))}
        for turn in turns
        for role, name, text in zip(("user", "assistant"), ("history", answer), turn, strict=True)
    ]
