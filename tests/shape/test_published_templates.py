"""Under each chat template that TRL ships, the targets are what the model must write.

That is all which `apply_chat_template` puts after the generation prompt, up to the stop token.
A template that marks its answers with {% generation %} has what it marks trained on too.
"""

import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
from jinja2 import TemplateError
from marked import trained_in
from support import prepare
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
MARKER = re.compile(
    r"<\|[\w/]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|</?(?:s|tool_call|assistant|user)>"
    r"|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)
# These are the tokens on which each family stops. The first is its EOS.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "gemma4|diffusion": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava|mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A town"}}}
TOOL = {"type": "function", "function": {"name": "tide", "description": "Ask", "parameters": PORT}}
CALL = {"id": "abcdefghi", "type": "function"}
CALL["function"] = {"name": "tide", "arguments": {"port": "Oban"}}
QUESTION, ANSWER = {"role": "user", "content": "When?"}, {"role": "assistant", "content": "Soon."}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "tide", "tool_call_id": "abcdefghi", "content": "14:05"}
THOUGHT = dict.fromkeys(["reasoning_content", "thinking", "reasoning"], "Let me see.")
CHATS = {
    "plain": {"messages": [QUESTION, ANSWER]},
    "two turns": {"messages": [QUESTION, ANSWER | {"content": "Where?"}, QUESTION, ANSWER]},
    "call": {"messages": [QUESTION, CALLING], "tools": [TOOL]},
    "result": {"messages": [QUESTION, CALLING, RESULT, ANSWER], "tools": [TOOL]},
    "reasoning": {"messages": [QUESTION, ANSWER | THOUGHT]},
    "reasoning as text": {"messages": [QUESTION, ANSWER | {"content": "<think>Hm.</think>Soon."}]},
}


def tokenizer_for(path):
    """Each byte is a token, so that a target can begin anywhere."""
    source = path.read_text("utf-8")
    stops = next(tokens for family, tokens in STOPS.items() if re.match(family, path.stem))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.ByteLevelBPETokenizer({byte: id for id, byte in enumerate(alphabet)}, [])
    backend.add_special_tokens(sorted({*MARKER.findall(source), *stops, "<s>"}))
    backend.add_tokens(["<think>", "</think>"])  # In published tokenizers these are not special.
    named = {"bos_token": "<s>", "eos_token": stops[0], "chat_template": source}
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, **named), stops


def expected_for(name, auto, stops, chat):
    """Return the last answer's ids and whether each is a target, with the ids before it.

    There is none where the template refuses the chat, or writes it otherwise than its own prompt.
    """
    render, source = partial(auto.apply_chat_template, tools=chat.get("tools")), auto.chat_template
    messages = chat["messages"]
    if "tools" in chat and "tool_calls" not in source:
        return None
    if re.match("idefics|llava|smolvlm(?!_v2)", name):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    try:
        prompt = render(messages[:-1], add_generation_prompt=True)["input_ids"]
        whole = render(messages, return_assistant_tokens_mask="endgeneration" in source)
    except (TemplateError, TypeError):
        return None
    ids, start = whole["input_ids"], len(prompt)
    if ids[:start] != prompt or not re.search("Soon|Oban", auto.decode(ids[start:])):
        return None
    stop_ids = auto.convert_tokens_to_ids(stops)
    stop = next((i + 1 for i in range(start, len(ids)) if ids[i] in stop_ids), len(ids))
    marked = whole.get("assistant_masks", [0] * len(ids))
    targets = [start <= i < stop or bool(marked[i]) for i in range(len(ids))]
    # The prompt's start may hold today's date, which a corpus must not depend on.
    first = start - min(start, 5)
    return ids[first:], targets[first:]


def check(path):
    """Return how many of the chats could be compared."""
    auto, stops = tokenizer_for(path)
    found = {name: expected_for(path.stem, auto, stops, chat) for name, chat in CHATS.items()}
    expected = {name: result for name, result in found.items() if result}
    if expected:
        corpus = prepare([CHATS[name] for name in expected], auto, path.stem, engine="reference")
    for index, (name, (ids, targets)) in enumerate(expected.items()):
        got = corpus[index].tolist()[-len(ids) :], trained_in(corpus, index)[-len(ids) :]
        assert got == (ids, targets), f"{path.stem}, {name}: {auto.decode(ids)!r}"
    return len(expected)


@pytest.mark.templates
def test_every_template_on_plain_chats_with_tools_and_with_reasoning():
    counts = list(map(check, sorted(FOLDER.glob("*.jinja"))))
    # Two templates write every answer otherwise than their prompt begins it.
    assert counts.count(0) <= 2
    assert sum(counts) > 900
