"""Which chat template applies: a given one, a built-in one or the tokenizer's."""

from pathlib import Path
from typing import Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_bytes
from corpusmill._base.settings import suggestion
from corpusmill._tokenize.canonical import Json

# Each writes a message's content as it is, whatever it holds. `ChatTemplate` relies on that.
BUILT_IN = {
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # For a tokenizer with no marker but its EOS.
    "plain": (
        "{{ bos_token if bos_token != eos_token }}{% for m in messages %}"
        "### {{ m['role'] | capitalize }}:\n{{ m['content'] }}"
        "{{ eos_token if m['role'] == 'assistant' else '\\n\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}### Assistant:\n{% endif %}"
    ),
}
MARKERS_OF = {"chatml": ("<|im_start|>", "<|im_end|>")}


def given_template(option: str) -> str:
    if option in BUILT_IN or "{{" in option or "{%" in option:
        return BUILT_IN.get(option, option)
    if not (path := Path(option).expanduser()).is_file():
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
    """By name. Some tokenizers have one for tools beside the default."""
    found: Any = config.get("chat_template") or {}
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return {"default": found} if isinstance(found, str) else dict(found)


def token_names(config: Json) -> dict[str, str]:
    return {name: value for name, value in config.items() if name.endswith("_token")}
