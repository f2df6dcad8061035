"""Finding a chat template's source: built in, given by the user, or in the tokenizer's files."""

from pathlib import Path
from typing import Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_bytes
from corpusmill._base.settings import suggestion
from corpusmill._tokenize.canonical import Json

# A message always has "role" and "content". It may have more keys, such as "tool_calls".
Message = dict[str, Any]

# Each of these writes a message's content unchanged. `ChatTemplate` relies on that to skip Jinja.
BUILT_IN = {
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # This one is for a tokenizer whose only special token is its EOS.
    "plain": (
        "{{ bos_token if bos_token != eos_token }}{% for m in messages %}"
        "### {{ m['role'] | capitalize }}:\n{{ m['content'] }}"
        "{{ eos_token if m['role'] == 'assistant' else '\\n\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}### Assistant:\n{% endif %}"
    ),
}
# A built-in template needs these special tokens, which are added to a tokenizer that lacks them.
MARKERS_OF = {"chatml": ("<|im_start|>", "<|im_end|>")}


def given_template(option: str) -> str:
    """Return the source for --chat-template, which is a built-in name, Jinja itself, or a file."""
    if option in BUILT_IN:
        return BUILT_IN[option]
    if "{{" in option or "{%" in option:
        return option
    path = Path(option).expanduser()
    if not path.is_file():
        raise CorpusmillError(
            f"--chat-template {option} is not a file. Name a Jinja file, or one of "
            f"{', '.join(BUILT_IN)}.{suggestion(option, BUILT_IN)}"
        )
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise CorpusmillError(f"--chat-template {option} is not UTF-8. Save it so.") from None
    return text.replace("\r\n", "\n")


def templates_in(config: Json) -> dict[str, str]:
    """Return a tokenizer's templates by name. Some have "tool_use" as well as "default"."""
    templates: Any = config.get("chat_template") or {}
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates)


def token_names(config: Json) -> dict[str, str]:
    """Return the variables that a template may use for special tokens, such as `eos_token`."""
    return {name: value for name, value in config.items() if name.endswith("_token")}
