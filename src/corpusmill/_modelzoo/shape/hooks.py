"""ModelZoo's built-in read hooks. Each gives a record's turns, and a turn holds named regions."""

from collections.abc import Callable
from typing import Any

from corpusmill._shape.messages import ROLES
from corpusmill._shape.records import BadRecordError, LeftOutError

Record = dict[str, Any]
Turns = list[dict[str, Any]]


def _turn(kind: str | None, text: Any, strip: bool = False) -> dict[str, Any]:
    text = text.strip() if strip and isinstance(text, str) else text
    return {"type": kind, "content": [{"text": text}]}


def _image(value: Any) -> dict[str, Any]:
    return {"image": value.get("path") if isinstance(value, dict) else value}


def _invalid(detail: str) -> BadRecordError:
    return BadRecordError("invalid-chat", f"{detail}. Mend the record, or read_hook_kwargs")


def _messages(value: Any, role_key: str, content_key: str) -> list[tuple[str, Any]]:
    if not isinstance(value := value or [], list) or not all(isinstance(m, dict) for m in value):
        raise _invalid("the conversation is not a list of messages")
    if not all(isinstance(m.get(role_key), str) and content_key in m for m in value):
        raise _invalid(f"a message lacks {role_key} or {content_key}")
    return [(ROLES.get(m[role_key], m[role_key]), m[content_key]) for m in value]


def text_read_hook(record: Record, *, text_key: str) -> Turns:
    return [_turn(None, record[text_key], strip=True)]


def prompt_completion_text_read_hook(
    record: Record, *, prompt_key: str, completion_key: str
) -> Turns:
    return [_turn("prompt", record[prompt_key]), _turn("completion", record[completion_key])]


def prompt_completion_chat_read_hook(
    record: Record, *, prompt_key: str, completion_key: str
) -> Turns:
    return [
        _turn("user", record[prompt_key], True),
        _turn("assistant", record[completion_key], True),
    ]


def chat_read_hook(
    record: Record,
    *,
    multi_turn_key: str,
    multi_turn_role_key: str = "role",
    multi_turn_content_key: str = "content",
) -> Turns:
    messages = _messages(record[multi_turn_key], multi_turn_role_key, multi_turn_content_key)
    system = messages[:1] if messages and messages[0][0] == "system" else []
    roles = [role for role, _ in messages[len(system) :]]
    if len(roles) % 2 or any(a == b for a, b in zip(roles[::2], roles[1::2], strict=False)):
        raise LeftOutError("unpaired-turns", "the turns are not questions and answers in pairs")
    return [_turn(*message, strip=n >= len(system)) for n, message in enumerate(messages)]


def dpo_read_hook(
    record: Record,
    *,
    chosen_key: str,
    rejected_key: str,
    prompt_key: str | None = None,
    assistant_role: str = "assistant:",
) -> Turns:
    chosen, rejected = record[chosen_key] or "", record[rejected_key] or ""
    if isinstance(chosen, list) and isinstance(rejected, list):
        if not all(isinstance(item, dict) and "content" in item for item in chosen + rejected):
            raise _invalid(f"a message in {chosen_key} or {rejected_key} has no content")
        good, bad = ([item["content"] for item in side] for side in (chosen, rejected))
        if len(good) != 2 or len(bad) != 2:
            raise LeftOutError("several-turns", "the hook takes one question and one answer")
        texts = good[0], good[1], bad[1]
    elif not isinstance(chosen, str) or not isinstance(rejected, str):
        raise _invalid(f"{chosen_key} and {rejected_key} are neither both texts nor both lists")
    elif prompt_key:
        texts = record[prompt_key], chosen, rejected
    else:
        # One character at a time, since İ would grow and move the offset.
        at = "".join(c.lower()[0] for c in chosen).rfind(assistant_role.lower())
        if at < 0:
            raise LeftOutError("no-prompt", f"{chosen_key} has no {assistant_role}")
        at += len(assistant_role)
        texts = chosen[:at], chosen[at:], rejected[at:]
    return list(map(_turn, ("prompt", "chosen", "rejected"), texts))


def pretraining_image_captions_hook(record: Record, *, image_key: str, caption_key: str) -> Turns:
    return [{"content": [_image(record[image_key]), {"text": record[caption_key]}]}]


def finetuning_image_captions_hook(record: Record, *, image_key: str, caption_key: str) -> Turns:
    image = {"type": "prompt", "content": [_image(record[image_key])]}
    return [image, _turn("completion", record[caption_key])]


def _llava(
    messages: list[tuple[str, Any]], image: Any, marker: str, phase: int, strips_answers: bool
) -> Turns:
    turns = []
    for role, text in messages:
        sides = (text or "").split(marker)
        if role not in ("system", "user", "assistant"):
            raise _invalid(f"the role {role} is none of human, user, gpt, assistant and system")
        if len(sides) > (2 if role == "user" else 1):
            raise _invalid(f"{marker} may stand once in a user's turn, and nowhere else")
        if len(sides) == 1:
            turns.append(_turn(role, text, strip=strips_answers or role != "assistant"))
            continue
        rest = "" if phase == 1 else "".join(side.strip() for side in sides)
        turns.append({"type": role, "content": [_image(image), *[{"text": rest}] * bool(rest)]})
    return turns


def finetuning_llava_hook(
    record: Record,
    *,
    multi_turn_key: str,
    image_key: str,
    image_token: str,
    phase: int,
    multi_turn_role_key: str = "from",
    multi_turn_content_key: str = "value",
) -> Turns:
    messages = _messages(record[multi_turn_key], multi_turn_role_key, multi_turn_content_key)
    return _llava(messages, record[image_key], image_token, phase, strips_answers=True)


def finetuning_llava_hook_prompt_completion(
    record: Record,
    *,
    multi_turn_key: str,
    image_key: str,
    image_token: str,
    phase: int,
    multi_turn_role_key: str = "from",
    multi_turn_content_key: str = "value",
) -> Turns:
    messages = _messages(record[multi_turn_key], multi_turn_role_key, multi_turn_content_key)
    if not record[image_key] or any(role == "system" for role, _ in messages):
        raise _invalid("this hook needs an image, and takes no system turn")
    turns = _llava(messages, record[image_key], image_token, phase, strips_answers=False)
    return [t | {"type": "prompt" if t["type"] == "user" else "completion"} for t in turns]


BUILT_IN: dict[str, Callable[..., Turns]] = {
    hook.__name__: hook
    for hook in (
        text_read_hook,
        prompt_completion_text_read_hook,
        prompt_completion_chat_read_hook,
        chat_read_hook,
        dpo_read_hook,
        pretraining_image_captions_hook,
        finetuning_image_captions_hook,
        finetuning_llava_hook,
        finetuning_llava_hook_prompt_completion,
    )
}
