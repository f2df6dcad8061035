"""`chat`: a conversation with a model that is loaded once, printed as it is written."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from corpusmill._base.console import Console, printable
from corpusmill._base.errors import CorpusmillError
from corpusmill._generate.loaded import LoadedModel, encodable, using
from corpusmill._generate.prompts import MOST_TOKENS, Prompt, written_field
from corpusmill._generate.settings import WritingSettings
from corpusmill._generate.writing import Draft
from corpusmill._shape.chat_templates import Message
from corpusmill._shape.template import parse

_RESET = "/reset"


def chat(
    name: str, lines: Iterable[str] | None, settings: WritingSettings, console: Console, quiet: bool
) -> dict[str, Any]:
    """Answer each line, or those of the standard input. Return what `--json` prints."""
    with using(name, settings, console) as model:
        if not model.is_causal:
            raise CorpusmillError(f"{model.source.described} writes no text. Try it with `sample`.")
        model.seed()
        if not model.chat and not _fields_of_exchange(model):
            console.say("The model has no chat template, so it continues each line.")
        messages, was_cut = model.first_messages(), False
        for line in _typed_lines(console) if lines is None else lines:
            text = encodable(line).strip("\ufeff\r\n")
            if text.strip() == _RESET:
                messages, was_cut = model.first_messages(), False
            elif text.strip():
                messages.append({"role": "user", "content": text})
                prompt = _prompt(model, messages)
                if prompt.cut and not was_cut:
                    console.warn(prompt.cut)
                was_cut = bool(prompt.cut and model.chat)
                answer = _answer(model, prompt, quiet, is_typed=lines is None and _is_terminal())
                messages.append({"role": "assistant", "content": answer})
        return {"messages": messages, "step": model.weights.step}


def _is_terminal() -> bool:
    return sys.stdin.isatty() or "ipykernel" in sys.modules


def _typed_lines(console: Console) -> Iterator[str]:
    if not _is_terminal():
        try:
            yield from sys.stdin
        except UnicodeDecodeError as error:
            raise CorpusmillError(f"The input is not {error.encoding}. Save it so.") from None
        return
    with suppress(ImportError):  # Importing it gives `input` its line editing and history.
        import readline  # noqa: F401
    console.say(f"Type a line. Ctrl-C stops an answer, {_RESET} starts anew, and Ctrl-D ends.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> ")
    print()


def _fields_of_exchange(model: LoadedModel) -> list[str]:
    """A template of two fields, such as a question and an answer, serves for one exchange."""
    keys = parse(model.template.text)[1] if model.template and not model.settings.no_chat else []
    return keys if len(set(keys)) == len(keys) == 2 else []


def _prompt(model: LoadedModel, messages: list[Message]) -> Prompt:
    if model.chat:
        return model.prompter.answering(model.chat, messages, MOST_TOKENS)
    text = messages[-1]["content"]
    if model.template and (keys := _fields_of_exchange(model)):
        written = written_field(model.template, keys[:1])
        return model.prompter.filling(model.template, {keys[0]: text}, written)
    return model.prompter.continuing(text)


def _answer(model: LoadedModel, prompt: Prompt, quiet: bool, is_typed: bool) -> str:
    shown = ""

    def show(draft: Draft) -> None:
        nonlocal shown
        text = draft.text.strip()
        if not draft.is_done:  # The next token may complete a character, or the text that stops.
            text = text[: max(0, len(text) - len(prompt.stop_text))].rstrip("\ufffd")
        if not quiet:
            print(printable(text[len(shown) :]), end="", flush=True)
        if draft.is_done or len(text) > len(shown):
            shown = text

    with suppress(*[KeyboardInterrupt] * is_typed):
        model.writer.write([prompt], show)
    if not quiet:
        print(flush=True)
    return shown
