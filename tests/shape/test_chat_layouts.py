"""A chat in any usual layout is understood, or is a bad record. None is stored wrongly."""

import csv
import json
import re
from pathlib import Path

import pytest
from marked import marked_text
from support import prepare, refusal, write_jsonl

MARKERS = ["<|u|>", "<|a|>", "<|end|>"]
TURN = "{{ '<|a|>' if m.role == 'assistant' else '<|u|>' }}"
PROMPT = "{% if add_generation_prompt %}<|a|>{% endif %}"


def template(body, end="<|end|>"):
    return "{% for m in messages %}" + TURN + body + end + "{% endfor %}" + PROMPT


def calling(arguments):
    call = "{{ c.function.name }}" + arguments
    return template("{{ m.content }}{% for c in m.tool_calls or [] %}" + call + "{% endfor %}")


PLAIN, CALLING = template("{{ m.content }}"), calling("{{ c.function.arguments | tojson }}")
QUESTION, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CALLED = '<|u|>Q<|end|><|a|>«sum{"n": 2}<|end|>»'


def call_with(arguments):
    function = {"name": "sum", "arguments": arguments}
    return {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}


@pytest.fixture
def stored(bpe):
    def stored(inputs, source=PLAIN, **options):
        corpus = prepare(inputs, bpe, chat_template=source, add_token=MARKERS, **options)
        stored.report = corpus.report
        return [marked_text(corpus, index) for index in range(len(corpus))]

    return stored


@pytest.mark.parametrize("source", [CALLING, calling("{{ '' + c.function.arguments }}")])
@pytest.mark.parametrize("arguments", [{"n": 2}, '{"n": 2}'])
def test_a_calls_arguments_take_the_form_that_the_template_wants(stored, source, arguments):
    assert stored([{"messages": [QUESTION, call_with(arguments)]}], source) == [CALLED]


def test_sharegpts_function_call_is_a_tool_call(stored):
    call = {"from": "function_call", "value": json.dumps({"name": "sum", "arguments": {"n": 2}})}
    record = {"conversations": [{"from": "human", "value": "Q"}, call]}
    assert stored([record], CALLING) == [CALLED]


def test_a_template_may_insist_that_a_result_follows_a_call(stored):
    insists = (
        "{% for m in messages if m.role == 'tool' and not messages[1].tool_calls %}"
        "{{ raise_exception('no call') }}{% endfor %}"
    )
    messages = [QUESTION, call_with({"n": 2}), {"role": "tool", "content": "4"}, ANSWER]
    expected = CALLED + "<|u|>4<|end|><|a|>«A<|end|>»"
    assert stored([{"messages": messages}], insists + CALLING) == [expected]


def test_an_eos_after_the_closer_is_a_target(stored):
    source = template("{{ m.content }}", "<|end|>{{ eos_token }}")
    expected = "<|u|>Q<|end|></s><|a|>«A<|end|></s>»"
    assert stored([{"messages": [QUESTION, ANSWER]}], source) == [expected]


def test_what_follows_the_generation_prompt_is_a_target(stored):
    source = template("{% if m.role != 'user' %}<t>{{ m.thinking }}</t>{% endif %}{{ m.content }}")
    records = [{"messages": [QUESTION, ANSWER | more]} for more in ({}, {"thinking": "Hm"})]
    assert stored(records, source) == [
        "<|u|>Q<|end|><|a|>«<t></t>A<|end|>»",
        "<|u|>Q<|end|><|a|>«<t>Hm</t>A<|end|>»",
    ]
    assert not stored.report["noticed"]
    stored(records)
    assert stored.report["noticed"] == {"not-in-template": 1}


def test_parts_of_text_under_another_key(stored):
    def record(key):
        return {"messages": [QUESTION, ANSWER | {"content": [{"type": "text", key: "A"}]}]}

    assert stored([record("value")]) == ["<|u|>Q<|end|><|a|>«A<|end|>»"]
    said = refusal(stored, write_jsonl("in.jsonl", [record("value"), record("words")]))
    assert said.startswith("in.jsonl, line 2: a part of a message in messages has no text")


def test_an_answer_to_avoid_is_left_out_and_counted(stored):
    records = [{"prompt": [QUESTION], "completion": [ANSWER], "label": x} for x in (False, True)]
    assert len(stored(records)) == 1
    assert stored.report["skipped"] == {"labelled-false": 1}


def test_a_json_file_that_is_one_chat(bpe):
    Path("in.json").write_text(json.dumps({"messages": [QUESTION, ANSWER]}, indent=2))
    corpus = prepare("in.json", bpe, chat_template="plain")
    assert len(corpus) == 1
    assert marked_text(corpus, 0).endswith("«A</s>»")


@pytest.mark.parametrize("between", ["}, {", "}\n {"], ids=["a list", "an array"])
def test_messages_as_pandas_writes_them_into_a_csv(stored, between):
    with open("in.csv", "w", newline="") as file:
        cell = repr([QUESTION, ANSWER]).replace("}, {", between)
        csv.writer(file).writerows([["id", "messages"], [1, cell]])
    assert stored("in.csv") == ["<|u|>Q<|end|><|a|>«A<|end|>»"]


def test_a_chat_of_too_many_messages_is_refused_by_a_stated_limit(stored):
    write_jsonl("in.jsonl", [{"messages": [QUESTION, ANSWER] * 25_001}])
    assert "line 1: the chat has over 50,000 messages" in refusal(stored, "in.jsonl")


def test_reasoning_within_an_answer_is_counted_if_the_template_drops_it(stored):
    records = [{"messages": [QUESTION, ANSWER | {"content": "<think>\nWhy\n</think>A"}]}]
    dropping = template("{{ m.content.split('</think>')[-1] }}")
    assert stored(records, dropping) == ["<|u|>Q<|end|><|a|>«A<|end|>»"]
    assert stored.report["noticed"] == {"not-in-template": 1}
    stored(records)
    assert not stored.report["noticed"]


def test_an_eos_after_the_closing_marker_and_a_line_break_is_trained_on(stored):
    source = template("{{ m.content }}", "<|end|>{{ '\\n' }}") + "{{ eos_token }}"
    (text,) = stored([{"messages": [QUESTION, ANSWER] * 2}], source)
    assert text.count("«A<|end|>»\n<|u|>") == 1
    assert re.search(r"«A<\|end\|>\n<[^»]+>»$", text)
