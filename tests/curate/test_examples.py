"""Chats and other examples are near-duplicates by their own text, and not by what they share."""

from pathlib import Path

import pytest
from curating import CHINESE, TURKISH, corpus_of, curate, dropped, paragraphs

SHARED, OTHER_SHARED = (" ".join(paragraphs(5, seed=seed)) for seed in (1, 2))
QUESTIONS, ANSWERS = paragraphs(12, 15, seed=3), paragraphs(12, 90, seed=4)
RECORDS = list(zip(QUESTIONS, ANSWERS, strict=True))
CHAT = {"chat_template": "chatml"}


def chat(question, answer, system=""):
    turns = {"system": system, "user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


def kept_for(records, tokenizer, **shape):
    corpus_of(records, tokenizer, **shape)
    curate(near_duplicates=True)
    return {number: entry["kept"] for number, entry in dropped().items()}


TOOLS = [{"type": "function", "function": {"name": "look_up", "description": SHARED}}]
WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}\n{{ m.role }}: {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}\nassistant: {% endif %}"
)
FORMS = {
    "a system prompt": (lambda q, a: chat(q, a, SHARED), CHAT),
    "a passage": (lambda q, a: chat(f"{SHARED} {q}", a), CHAT),
    "a passage in a prompt": (lambda q, a: {"prompt": f"{SHARED} {q}", "completion": a}, {}),
    "schemas": (lambda q, a: chat(q, a) | {"tools": TOOLS}, {"chat_template": "tools.jinja"}),
    "a template": (lambda q, a: {"q": q, "a": a}, {"template": SHARED + " {q} {a}"}),
    "a template with a prompt": (
        lambda q, a: {"q": q, "a": a},
        {"template": SHARED + " {q} {a}", "train_on": "a"},
    ),
}


@pytest.mark.parametrize("answer", [None, "yes", "The passage does not tell enough to answer."])
@pytest.mark.parametrize("form", FORMS)
def test_shared_text_makes_no_copies_and_hides_none(bpe, form, answer):
    Path("tools.jinja").write_text(WITH_TOOLS)
    make, shape = FORMS[form]
    pairs = [(question, answer or own) for question, own in RECORDS]
    question, same = pairs[3]
    pairs.append((question.upper(), same if answer else f"Well. {same}"))
    assert kept_for([make(*pair) for pair in pairs], bpe, chunk_size="9kB", **shape) == {12: 3}


def test_a_copy_is_found_under_another_system_prompt_unless_that_may_be_its_question(bpe):
    pairs = [RECORDS[0], ("Is it true?", "Yes.")]
    records = [chat(*pair, system) for pair in pairs for system in (SHARED, OTHER_SHARED)]
    assert kept_for(records, bpe, **CHAT) == {1: 0}


def test_a_long_stock_answer_to_other_long_questions_is_no_copy(bpe):
    assert kept_for([chat(text, ANSWERS[0]) for text in paragraphs(6)], bpe, **CHAT) == {}


def test_questions_that_differ_in_a_sign_and_other_answers_to_one_question(bpe):
    pairs = [("What is 7 + 0?", "7"), ("What is 7 - 0?", "7"), ("What is 7 + 0?", "Seven")]
    pairs += [(SHARED, "+"), (SHARED, "-"), (SHARED, "+")]
    assert kept_for([chat(*pair) for pair in pairs], bpe, **CHAT) == {5: 3}


@pytest.mark.parametrize("shape", [{}, CHAT])
def test_preference_pairs_are_copies_only_if_both_sides_are(bpe, shape):
    good, bad, worse = OTHER_SHARED, *QUESTIONS[:2]
    sides = [(good, bad), (good, worse), (bad, good), (bad, worse), (f"Well. {good}", worse)]
    records = [{"prompt": SHARED, "chosen": a, "rejected": b} for a, b in sides]
    assert kept_for(records, bpe, **shape) == {4: 1}


def test_unknown_words_are_not_outweighed_by_a_prompt_that_is_known(wordpiece):
    texts = [CHINESE[n : n + 5] for n in range(4)]
    records = [{"prompt": f"{SHARED} {text}", "completion": "yes"} for text in texts]
    records += [{"prompt": SHARED, "completion": text} for text in texts]
    corpus_of(records, wordpiece)
    result = curate(near_duplicates=True)
    assert result["dropped"] == {}
    assert "does not compare 8 documents" in result["notes"][1]


def test_one_label_for_other_images_is_no_copy(bpe):
    records = [{"image": name, "caption": "A cat."} for name in ("a.png", "b.png")]
    for record in records:
        Path(record["image"]).touch()
    assert kept_for(records, bpe, image_key="image") == {}


def test_the_language_is_not_that_of_the_system_prompt(bpe):
    corpus_of(
        [chat("Bugün ne yaptınız?", TURKISH, SHARED), chat(*RECORDS[0], TURKISH * 5)], bpe, **CHAT
    )
    curate(language="tr")
    assert {n: entry["language"] for n, entry in dropped().items()} == {1: "en"}
