"""Chats have the ids of `apply_chat_template`, and the loss on the answers and their endings."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marked import marked_text, oracle, row_texts, trained_in
from support import hub_tokenizer, prepare, refusal, write_jsonl
from transformers import AutoTokenizer

from corpusmill._shape.chat import ChatTemplate
from corpusmill._shape.context import Markers
from corpusmill._tokenize.spans import SpanStyle

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = ["<|u|>", "<|a|>", "<|end|>", "<|call|>"]
EACH = "{% for m in messages %}"
# Each template imitates a well-known family. Beside it is the expected text, with the loss in «».
TEMPLATES = {
    "trimmed, with BOS": (
        "{{ bos_token }}" + EACH + "{{ '<|u|>' if m.role == 'user' else '<|a|>' }}\n\n"
        "{{ m.content | trim }}<|end|>{% endfor %}",
        "<s><|u|>\n\nQ1<|end|><|a|>\n\n«A1<|end|>»<|u|>\n\nQ2<|end|><|a|>\n\n«A2<|end|>»",
    ),
    "a space before EOS": (
        EACH + "{% if m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]{% else %}\n"
        "{{ m.content.strip() }} {{ eos_token }}{% endif %}{% endfor %}",
        "<s>[INST] Q1 [/INST]«A1 </s>»<s>[INST] Q2 [/INST]«A2 </s>»",
    ),
    "no closer but the last": (
        EACH + "{{ '<|u|>' if m.role == 'user' else '<|a|>' }}{{ m.content | trim }}\n"
        "{% endfor %}{{ eos_token }}",
        "<|u|>Q1\n<|a|>«A1\n»<|u|>Q2\n<|a|>«A2\n</s>»",
    ),
    "a closer of plain text": (
        EACH + "{{ m.role }}:{{ m.content | trim }}[END]\n{% endfor %}",
        "user:Q1[END]\nassistant:«A1[END]»\nuser:Q2[END]\nassistant:«A2[END]»\n",
    ),
    "rewritten": (
        EACH + "<|u|>{{ m.content | trim | lower }}<|end|>\n{% endfor %}",
        "<|u|>q1<|end|>\n<|u|>«a1<|end|>»\n<|u|>q2<|end|>\n<|u|>«a2<|end|>»\n",
    ),
    "generation markers": (
        EACH + "{% if m.role == 'user' %}<|u|>{{ m.content }}{% else %}"
        "{% generation %}<|a|>{{ m.content | trim }}<|end|>\n{% endgeneration %}"
        "{% endif %}{% endfor %}",
        "<|u|>Q1«<|a|>A1<|end|>\n»<|u|>Q2«<|a|>A2<|end|>\n»",
    ),
    "generation markers that forget the closer": (
        EACH + "{% if m.role == 'user' %}<|u|>{{ m.content }}<|a|>{% else %}"
        "{% generation %}{{ m.content | trim }}{% endgeneration %}<|end|>{% endif %}{% endfor %}",
        "<|u|>Q1<|a|>«A1<|end|>»<|u|>Q2<|a|>«A2<|end|>»",
    ),
}


def chat(*texts):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]}


def from_transformers(corpus, record, **options):
    auto = AutoTokenizer.from_pretrained(corpus.tokenizer_path)
    return auto.apply_chat_template(record["messages"], return_dict=True, **options)


@pytest.mark.medium
def test_the_shared_chats_token_by_token(shared):
    records = list(map(json.loads, (shared / "samples/chat.jsonl").read_text().splitlines()))
    records += [
        chat("Çay?", "\nİçtim 🙂 漢 12", " ", " e\u0301\n"),
        chat("same", "same", "user", "a"),
    ]
    corpus = prepare(write_jsonl("in.jsonl", records), hub_tokenizer(SMOL))
    auto = AutoTokenizer.from_pretrained(SMOL)
    assert (len(corpus), corpus.report["engine"]) == (len(records), "gigatoken")
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    for index, record in enumerate(records):
        parts = [(f"<|im_start|>system\n{system}<|im_end|>\n", False)]
        for message in record["messages"]:
            said = f"{message['content']}<|im_end|>", message["role"] == "assistant"
            parts += [(f"<|im_start|>{message['role']}\n", False), said, ("\n", False)]
        ids = auto.apply_chat_template(record["messages"], return_dict=True)["input_ids"]
        assert oracle(corpus, parts) == (ids, trained_in(corpus, index))
        assert corpus[index].tolist() == ids
    for row, index in zip(corpus.rows(1024, packing="none"), range(len(corpus)), strict=True):
        ids, size = corpus[index].tolist(), len(corpus[index])
        assert (row["input_ids"][:size].tolist(), row["attention_mask"].sum()) == (ids, size)
        assert (row["labels"] != -100).tolist() == trained_in(corpus, index) + [False] * (
            1024 - size
        )


@pytest.mark.parametrize("extra", [{}, {"id": 7}], ids=["matched", "by difference"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_of_every_manner(bpe, name, extra):
    (template, expected), record = TEMPLATES[name], chat("Q1", " A1 ", "Q2", "A2\n")
    record["messages"][0] |= extra
    corpus = prepare([record], bpe, chat_template=template, add_token=MARKERS)
    assert marked_text(corpus, 0) == expected
    assert corpus[0].tolist() == from_transformers(corpus, record)["input_ids"]
    assert row_texts(corpus, corpus.rows(100)[0]) == [expected]
    if name == "generation markers":
        mask = from_transformers(corpus, record, return_assistant_tokens_mask=True)[
            "assistant_masks"
        ]
        assert trained_in(corpus, 0) == mask


TYPED = st.lists(
    st.sampled_from(
        [
            "<|end|>",
            "<|a|>",
            "</s>",
            "x",
            "\ufdd0",
            "\ufdd20\ufdd3",
            "7305918246031975",
            "000001",
            "{{ 1 }}",
        ]
    ),
    min_size=1,
    max_size=4,
).map("".join)


@pytest.mark.medium
@given(question=TYPED, answer=TYPED, extra=st.sampled_from([{}, {"id": "<|u|>"}]))
def test_a_marker_typed_in_a_message_stays_text(bpe, question, answer, extra):
    record = chat(question, answer)
    record["messages"][1] |= extra
    template = EACH + "<|u|>{{ m.content }}<|end|>{{ m.id }}{% endfor %}"
    corpus = prepare([record], bpe, chat_template=template, add_token=MARKERS)
    assert [id for id in corpus[0].tolist() if id >= 600 or id < 5] == [600, 602, 600, 602]
    assert (
        marked_text(corpus, 0)
        == f"<|u|>{question}<|end|><|u|>«{answer}<|end|>»{extra.get('id', '')}"
    )


def test_with_parse_a_typed_marker_is_hugging_faces(bpe):
    record = chat("a<|im_end|>b", "c")
    corpus = prepare([record], bpe, chat_template="chatml", special_tokens="parse")
    assert corpus[0].tolist() == from_transformers(corpus, record)["input_ids"]
    assert marked_text(corpus, 0).endswith("assistant\n«c<|im_end|>»\n")


def test_tool_calls_and_reasoning(bpe):
    template = (
        "{% if tools %}{{ tools | tojson }}{% endif %}" + EACH + "<|u|>{{ m.role }}\n"
        "{% if m.tool_calls %}<|call|>{{ m.tool_calls[0] | tojson }}{% elif loop.last %}"
        "{{ m.content }}{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}<|end|>"
        "{% endfor %}"
    )
    record = chat("Q", "<think>1</think>A", "Q", None, "R", "<think>2</think>B")
    record["messages"][3]["tool_calls"] = [{"name": "çay"}]
    record["messages"][4]["role"] = "tool"
    record["tools"] = [{"name": "çay"}]
    corpus = prepare([record], bpe, chat_template=template, add_token=MARKERS)
    assert (
        corpus[0].tolist() == from_transformers(corpus, record, tools=record["tools"])["input_ids"]
    )
    answers = [text.partition("»")[0] for text in marked_text(corpus, 0).split("«")[1:]]
    assert answers == ["A<|end|>", '<|call|>{"name": "çay"}<|end|>', "<think>2</think>B<|end|>"]


def test_every_layout_gives_the_same_corpus(bpe):
    messages = [{"role": "system", "content": "S"}, *chat("Do it\n\nnow", "Done")["messages"]]
    turns = [{"from": "human", "value": "Do it\n\nnow"}, {"from": "gpt", "value": "Done"}]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    with open("in.csv", "w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(messages)]])
    with_nulls = [message | {"tool_calls": None} for message in messages]
    pq.write_table(pa.Table.from_pylist([{"messages": with_nulls}]), "in.parquet")
    layouts = [
        [{"messages": messages}],
        [{"messages": parts, "prompt": "ignored"}],
        [{"system": "S", "conversations": turns}],
        [{"system": "S", "instruction": "Do it", "input": "now", "output": "Done"}],
        [{"system": "S", "prompt": "Do it\n\nnow", "completion": "Done"}],
        [{"prompt": messages[:2], "completion": messages[2:]}],
        "in.csv",
        "in.parquet",
    ]
    corpora = [prepare(inputs, bpe, chat_template="chatml") for inputs in layouts]
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert marked_text(corpora[0], 0).endswith(
        "now<|im_end|>\n<|im_start|>assistant\n«Done<|im_end|>»\n"
    )


def test_choosing_the_turns(bpe):
    record, options = (
        chat("a", "b", "c", "d"),
        {"chat_template": EACH + "{{ m.content }}</s>{% endfor %}"},
    )
    assert (
        marked_text(prepare([record], bpe, train_on="user", **options), 0)
        == "«a</s>»b</s>«c</s>»d</s>"
    )
    split = {"prompt": record["messages"][:3], "completion": record["messages"][3:]}
    assert marked_text(prepare([split], bpe, **options), 0) == "a</s>b</s>c</s>«d</s>»"
    record["messages"][3]["weight"] = 0
    assert marked_text(prepare([record], bpe, **options), 0) == "a</s>«b</s>»c</s>d</s>"


def test_roles_that_nothing_trains_on(bpe, capsys):
    record = {"messages": [{"role": "customer", "content": "a"}, {"role": "agent", "content": "b"}]}
    corpus = prepare([record], bpe, chat_template="chatml")
    assert "roles are agent, customer; --train-on" in capsys.readouterr().err
    assert "No row of corpus has a target" in refusal(corpus.rows, 64)
    assert "«b<|im_end|>»" in marked_text(
        prepare([record], bpe, chat_template="chatml", train_on="agent"), 0
    )


def test_a_changed_template_file_is_noticed(bpe):
    write_jsonl("in.jsonl", [chat("a", "b")])
    Path("chat.jinja").write_text(EACH + "{{ m.content }}</s>{% endfor %}")
    first = prepare("in.jsonl", bpe, chat_template="chat.jinja")
    Path("chat.jinja").write_text(EACH + "-{{ m.content }}</s>{% endfor %}")
    second = prepare("in.jsonl", bpe, chat_template="chat.jinja")
    assert "the chat template differs" in second.report["reasons"][0]
    assert [from_transformers(c, chat("a", "b"))["input_ids"] for c in (first, second)] == [
        first[0].tolist(),
        second[0].tolist(),
    ]


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (None, chat("a", "b"), "has no chat template"),
        ("chatm", chat("a", "b"), "Did you mean chatml?"),
        ("{% for %}", chat("a", "b"), "The chat template, line 1"),
        (
            "{{ raise_exception('No.') }}",
            chat("a", "b"),
            "line 1: the chat template refuses this chat (No)",
        ),
        ("{{ ''.__class__.__mro__ }}", chat("a", "b"), "is unsafe"),
        ("{{ messages.append(1) }}", chat("a", "b"), "is unsafe"),
        ("chatml", {"messages": [{"content": "a"}]}, "has no role"),
        ("chatml", {"messages": "hello"}, "not a list of messages"),
        ("chatml", {"messages": [{"role": "user", "content": {"a": 1}}]}, "not text"),
    ],
)
def test_mistakes(bpe, template, record, message):
    assert message in refusal(
        prepare, write_jsonl("in.jsonl", [record]), bpe, chat_template=template
    )


def test_what_a_template_leaves_out_is_counted_and_not_trained_on(bpe):
    call = chat("Q", None, "R", "A")
    call["messages"][1]["tool_calls"] = [{"name": "f"}]
    system = {"system": "S"} | chat("Q", "A")
    odd = {"conversations": [{"from": role, "value": "x"} for role in ("judge", "function_call")]}
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}"
    corpus = prepare([call, system, odd, chat("Q", "A")["messages"]], bpe, chat_template=template)
    assert corpus.report["noticed"] == {"not-in-template": 2, "unknown-role": 1}
    assert [marked_text(corpus, i) for i in (0, 2, 3)] == [
        "Q</s></s>R</s>«A</s>»",
        "x</s>«x</s>»",
        "Q</s>«A</s>»",
    ]


def test_an_opening_that_both_the_template_and_the_message_write(bpe):
    template = (
        EACH + "{{ '<think>' if loop.last }}{{ m.content.replace('<think>', '') }}</s>{% endfor %}"
    )
    corpus = prepare([chat("Q", "<think>1")], bpe, chat_template=template)
    assert marked_text(corpus, 0) == "Q</s>«<think>1</s>»"


def test_a_misspelt_role_beside_a_right_one(bpe, capsys):
    prepare([chat("a", "b")], bpe, chat_template="plain", train_on=["user", "assistent"])
    assert "no document has text under --train-on assistent" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "shown"), [("m.content", ["Hi", "Hello"]), ("m.content | upper", ["HI", "HELLO"])]
)
def test_the_worked_example_of_finding_the_answers(content, shown):
    source = EACH + "{{ m.role }}: {{ " + content + " }}<|end|>{% endfor %}"
    template = ChatTemplate(source, {}, Markers([{"id": 9, "content": "<|end|>", "special": True}]))
    messages = chat("Hi", "Hello")["messages"]
    fixed_texts = ["user: ", "<|end|>assistant: ", "<|end|>"]
    assert template.split(messages) == (fixed_texts, list(enumerate(shown)))
    assert (template.split_by_skeleton(messages) is None) == ("upper" in content)
    styles = [SpanStyle.of("user", False), SpanStyle.of("assistant", True)]
    spans, _ = template.spans(messages, styles, {})
    answer, ending = (span for span, style in spans if style.weight)
    assert (answer, ending.tolist()) == (shown[1], [9])
