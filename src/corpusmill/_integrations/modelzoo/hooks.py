"""ModelZoo's built-in read hooks, under its names and with its arguments.

A read hook turns a record into what ModelZoo calls a semantic data array. That is a list of turns,
each with a type and a list of regions. A region maps a name to a text, or "image" to a path:

    [{"type": "prompt", "content": [{"image": "mill.png"}, {"text": "What is this?"}]},
     {"type": "completion", "content": [{"text": "A mill."}]}]
"""

from collections.abc import Callable
from typing import Any

from corpusmill._read.records import BadRecordError, LeftOutError
from corpusmill._shape.conversations import ROLE_ALIASES

Record = dict[str, Any]
SemanticDataArray = list[dict[str, Any]]
_Message = tuple[str, Any]  # These are the role and the content.


def _text_turn(turn_type: str | None, text: Any, *, strip: bool = False) -> dict[str, Any]:
    if strip and isinstance(text, str):
        text = text.strip()
    return {"type": turn_type, "content": [{"text": text}]}


def _image_region(value: Any) -> dict[str, Any]:
    return {"image": value.get("path") if isinstance(value, dict) else value}


def _invalid_chat(detail: str) -> BadRecordError:
    return BadRecordError("invalid-chat", f"{detail}. Mend the record, or read_hook_kwargs")


def _messages(value: Any, role_key: str, content_key: str) -> list[_Message]:
    """Check a conversation, and give roles such as "human" and "gpt" their usual names."""
    value = value or []
    if not isinstance(value, list) or not all(isinstance(m, dict) for m in value):
        raise _invalid_chat("the conversation is not a list of messages")
    if not all(isinstance(m.get(role_key), str) and content_key in m for m in value):
        raise _invalid_chat(f"a message lacks {role_key} or {content_key}")
    return [(ROLE_ALIASES.get(m[role_key], m[role_key]), m[content_key]) for m in value]


def text_read_hook(record: Record, *, text_key: str) -> SemanticDataArray:
    return [_text_turn(None, record[text_key], strip=True)]


def prompt_completion_text_read_hook(
    record: Record, *, prompt_key: str, completion_key: str
) -> SemanticDataArray:
    return [
        _text_turn("prompt", record[prompt_key]),
        _text_turn("completion", record[completion_key]),
    ]


def prompt_completion_chat_read_hook(
    record: Record, *, prompt_key: str, completion_key: str
) -> SemanticDataArray:
    return [
        _text_turn("user", record[prompt_key], strip=True),
        _text_turn("assistant", record[completion_key], strip=True),
    ]


def chat_read_hook(
    record: Record,
    *,
    multi_turn_key: str,
    multi_turn_role_key: str = "role",
    multi_turn_content_key: str = "content",
) -> SemanticDataArray:
    """Read an optional system message, which is not stripped, and then pairs of messages."""
    messages = _messages(record[multi_turn_key], multi_turn_role_key, multi_turn_content_key)
    turns = []
    if messages and messages[0][0] == "system":
        turns.append(_text_turn(*messages.pop(0)))
    roles = [role for role, _ in messages]
    if len(roles) % 2 or any(a == b for a, b in zip(roles[::2], roles[1::2], strict=False)):
        raise LeftOutError("unpaired-turns", "the turns are not questions and answers in pairs")
    return turns + [_text_turn(role, text, strip=True) for role, text in messages]


def dpo_read_hook(
    record: Record,
    *,
    chosen_key: str,
    rejected_key: str,
    prompt_key: str | None = None,
    assistant_role: str = "assistant:",
) -> SemanticDataArray:
    """Read a preference pair from two lists of messages, from three texts, or from two.

    Two texts both start with the prompt, which ends with the chosen one's last `assistant_role`.
    """
    chosen, rejected = record[chosen_key] or "", record[rejected_key] or ""
    if isinstance(chosen, list) and isinstance(rejected, list):
        if not all(isinstance(item, dict) and "content" in item for item in chosen + rejected):
            raise _invalid_chat(f"a message in {chosen_key} or {rejected_key} has no content")
        if len(chosen) != 2 or len(rejected) != 2:
            raise LeftOutError("several-turns", "the hook takes one question and one answer")
        prompt = chosen[0]["content"]
        chosen, rejected = chosen[1]["content"], rejected[1]["content"]
    elif not isinstance(chosen, str) or not isinstance(rejected, str):
        raise _invalid_chat(
            f"{chosen_key} and {rejected_key} are neither both texts nor both lists"
        )
    elif prompt_key:
        prompt = record[prompt_key]
    else:
        # `str.lower` would turn İ into two characters, and so move the offset.
        lowered = "".join(character.lower()[0] for character in chosen)
        role_start = lowered.rfind(assistant_role.lower())
        if role_start < 0:
            raise LeftOutError("no-prompt", f"{chosen_key} has no {assistant_role}")
        end = role_start + len(assistant_role)
        prompt, chosen, rejected = chosen[:end], chosen[end:], rejected[end:]
    return [
        _text_turn("prompt", prompt),
        _text_turn("chosen", chosen),
        _text_turn("rejected", rejected),
    ]


def pretraining_image_captions_hook(
    record: Record, *, image_key: str, caption_key: str
) -> SemanticDataArray:
    return [{"content": [_image_region(record[image_key]), {"text": record[caption_key]}]}]


def finetuning_image_captions_hook(
    record: Record, *, image_key: str, caption_key: str
) -> SemanticDataArray:
    prompt = {"type": "prompt", "content": [_image_region(record[image_key])]}
    return [prompt, _text_turn("completion", record[caption_key])]


def _llava_turns(
    messages: list[_Message], image: Any, image_token: str, phase: int, *, strip_answers: bool
) -> SemanticDataArray:
    """Start the user's turn that has `image_token` with the image. Phase 1 drops its text."""
    turns = []
    for role, text in messages:
        sides = (text or "").split(image_token)
        if role not in ("system", "user", "assistant"):
            raise _invalid_chat(
                f"the role {role} is none of human, user, gpt, assistant and system"
            )
        if len(sides) > (2 if role == "user" else 1):
            raise _invalid_chat(f"{image_token} may stand once in a user's turn, and nowhere else")
        if len(sides) == 1:
            turns.append(_text_turn(role, text, strip=strip_answers or role != "assistant"))
            continue
        regions = [_image_region(image)]
        question = "".join(side.strip() for side in sides)
        if question and phase != 1:
            regions.append({"text": question})
        turns.append({"type": role, "content": regions})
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
) -> SemanticDataArray:
    """Read a LLaVA conversation as a chat."""
    messages = _messages(record[multi_turn_key], multi_turn_role_key, multi_turn_content_key)
    return _llava_turns(messages, record[image_key], image_token, phase, strip_answers=True)


def finetuning_llava_hook_prompt_completion(
    record: Record,
    *,
    multi_turn_key: str,
    image_key: str,
    image_token: str,
    phase: int,
    multi_turn_role_key: str = "from",
    multi_turn_content_key: str = "value",
) -> SemanticDataArray:
    """Read a LLaVA conversation as prompts and completions, which use no chat template."""
    messages = _messages(record[multi_turn_key], multi_turn_role_key, multi_turn_content_key)
    if not record[image_key] or any(role == "system" for role, _ in messages):
        raise _invalid_chat("this hook needs an image, and takes no system turn")
    turns = _llava_turns(messages, record[image_key], image_token, phase, strip_answers=False)
    for turn in turns:
        turn["type"] = "prompt" if turn["type"] == "user" else "completion"
    return turns


BUILT_IN_HOOKS: dict[str, Callable[..., SemanticDataArray]] = {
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
