"""Tests of the keys that the shared cases leave out. Under `bpe`, each digit is a token."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from modelzoo import HOOKS, configure, decoded, params, read_hdf5, run, windows
from support import hub_tokenizer, reference, refusal, sentences
from transformers import AutoTokenizer

import corpusmill

BOS, PAD, EOS = 0, 1, 2
PAIR = {"prompt_key": "q", "completion_key": "a"}
TEMPLATE = "{% for m in messages %}{{ m.role[0] | upper }}{{ m.content }}</s>{% endfor %}"
LLAVA = {"multi_turn_key": "c", "image_key": "i", "image_token": "<image>", "phase": 2}


@pytest.fixture
def turns_hook():
    """Write a read hook that returns the turns in the record, and return its options."""
    Path("own.py").write_text("def turns(record, **keys):\n    return record[keys['turns_key']]")
    return {"hook": "own:turns", "keys": {"turns_key": "t"}}


def ids_of(folder, text):
    return reference(folder).encode(text, add_special_tokens=False).ids


@pytest.mark.medium
@given(
    lengths=st.lists(st.integers(1, 25), min_size=1, max_size=6),
    length=st.integers(2, 12),
    is_packed=st.booleans(),
    is_split=st.booleans(),
)
def test_windows(bpe, lengths, length, is_packed, is_split):
    texts = [("0123456789" * 3)[:n] for n in lengths]
    dataset = {"pack_sequences": is_packed, "split_text_to_tokenize": is_split}
    data = run(bpe, texts, dataset=dataset, processing={"max_seq_length": length})["data"]
    streams = [[BOS, *ids_of(bpe, text), EOS] for text in texts]
    streams = [[id for ids in streams for id in ids]] if is_packed else streams
    expected = [
        s[at : at + length + 1] for s in streams for at in range(0, len(s), length + (not is_split))
    ]
    assert windows(data, PAD) == [window for window in expected if len(window) > 1]
    assert ((data[:, 1] == 1) == (data[:, 2] != PAD)).all()


@pytest.mark.parametrize(("removes", "between"), [(False, "</s><s>"), (True, "</s>")])
def test_each_chunk_of_a_split_text_gets_the_tokenizers_special_tokens(bpe, removes, between):
    dataset = {
        "split_text_to_tokenize": True,
        "chunk_len_to_split": 2,
        "remove_bos_in_chunks": removes,
    }
    data = run(bpe, ["012 345 6"], dataset=dataset)["data"]
    assert decoded(data) == [f"<s>«012{between} 345{between} 6</s>»"]


def test_regions_with_weights_drops_and_tags(bpe, turns_hook):
    regions = [
        {"title": "01"},
        {"noise": "22"},
        {"none": None},
        {"body": "34", "include_tags": True},
    ]
    maps = {
        "semantic_loss_weight": {"title": 0, "body": 2},
        "semantic_drop_mask": {"noise": True},
        "max_seq_length": 32,
    }
    listed = {
        "content": regions[:2],
        "semantic_loss_weight": [3, 1],
        "semantic_drop_mask": [False, False],
    }
    data = run(
        bpe, [{"t": [{"content": regions}]}, {"t": [listed]}], processing=maps, **turns_hook
    )["data"]
    assert decoded(data) == ["<s>01«<|body|>34<|body|></s><s>0122</s>»"]
    assert data[0, 1, data[0, 1] > 0].tolist()[-8:] == [2, 1, 3, 3, 3, 1, 1, 1]
    inverted = run(bpe, processing=maps | {"inverted_mask": True}, **turns_hook)["data"]
    assert (inverted[:, 1] == (data[:, 1] == 0)).all()
    vsl = run(bpe, processing=maps, dataset={"use_vsl": True}, **turns_hook)["data"]
    assert (vsl[:, :3] == data).all()


def test_a_token_on_the_border_of_two_regions_goes_to_the_earlier(turns_hook):
    records = [
        {"t": [{"content": [{"a": "Say Hel"}, {"b": "lo world"}], "semantic_loss_weight": [0, 1]}]}
    ]
    data = run(hub_tokenizer("openai-community/gpt2"), records, **turns_hook)["data"]
    assert decoded(data, 50256) == ["Say Hello« world<|endoftext|>»"]


def test_overriding_eos_and_pad(bpe):
    data = run(bpe, ["01"], processing={"eos_id": 3, "max_seq_length": 5})["data"]
    assert data[0, 2, 2:].tolist() == [3, 3, 3]
    data = run(
        bpe, processing={"eos_id": 3, "pad_id": 4, "max_seq_length": 5, "input_ids_dtype": "int8"}
    )["data"]
    assert data[0, 2].tolist() == [*ids_of(bpe, "01"), 3, 4, 4]


def test_short_sequences_are_counted(bpe):
    whole = windows(run(bpe, sentences(30))["data"], PAD)
    short = windows(run(bpe, processing={"short_seq_prob": 0.5})["data"], PAD)
    assert all(a == b[: len(a)] for a, b in zip(short, whole, strict=True))
    assert 0.3 < np.mean([len(window) < 16 for window in short]) < 0.7
    lost = sum(map(len, whole)) - sum(map(len, short))
    assert params()["post-process"]["tokens_cut_by_short_seq_prob"] == lost


@pytest.mark.parametrize("use_vsl", [False, True])
def test_mlm_in_place(wordpiece, use_vsl):
    texts = sentences(60)
    allowed = reference(wordpiece).get_vocab().keys() - {"the"}
    dataset = {
        "training_objective": "mlm",
        "mlm_fraction": 0.5,
        "ignore_index": -1,
        "use_vsl": use_vsl,
    }
    found = run(
        wordpiece,
        texts,
        dataset=dataset | {"excluded_tokens": sorted(allowed)},
        processing={"max_seq_length": 64},
    )
    data, labels = found["data"], found["labels"][:, 0]
    restored = np.where(labels == -1, data[:, 0], labels)
    auto = AutoTokenizer.from_pretrained(wordpiece)
    pieces = [row[mask == 1] for row, mask in zip(restored, data[:, 1], strict=True)]
    if use_vsl:
        pieces = [
            p
            for ids, row in zip(pieces, data, strict=True)
            for p in np.split(ids, np.flatnonzero(row[3, : len(ids)] == 0)[1:])
        ]
        assert len(data) < len(texts)
    assert sorted(p.tolist() for p in pieces) == sorted(
        auto(texts, truncation=True, max_length=64)["input_ids"]
    )
    changed = data[:, 0][(labels != -1) & (data[:, 0] != labels)]
    assert set(changed) == {auto.mask_token_id, auto.vocab["the"]}
    assert 0.75 < (changed == auto.mask_token_id).sum() / (labels != -1).sum() < 0.85


@pytest.mark.parametrize("truncates", [False, True])
def test_bert_pretraining(wordpiece, truncates):
    texts, dataset = (
        sentences(9),
        {"training_objective": "bert_pretraining", "truncate_to_msl": truncates},
    )
    data = run(wordpiece, texts, dataset=dataset, processing={"min_sequence_len": 4})["data"]
    framed = [reference(wordpiece).encode(text).ids for text in texts]
    expected = [
        ids[at : at + 16] for ids in framed for at in range(0, 1 if truncates else len(ids), 16)
    ]
    assert [row[0, row[1] == 1].tolist() for row in data] == [
        ids for ids in expected if len(ids) >= 4
    ]
    assert not data[:, 2].any()


@pytest.mark.parametrize(
    ("truncation", "expected"),
    [
        ({"max_turn_length": 2}, "<s>6789:«XQXQ</s>»"),
        ({"max_turn_length": 2, "prompt_truncation_mode": "keep_start"}, "<s>0123:«XQXQ</s>»"),
    ],
)
def test_truncating_a_prompt_behind_a_bos(bpe, truncation, expected):
    options = {
        "dataset": {"sep_token": ":", "truncate_to_msl": truncation},
        "processing": {"max_seq_length": 11},
    }
    found = run(
        bpe,
        [{"q": "0123456789", "a": "XQXQ"}],
        "finetuning",
        "prompt_completion_text_read_hook",
        PAIR,
        **options,
    )
    assert decoded(found["data"]) == [expected]


def test_a_chat_with_other_role_names_and_a_system_turn_is_truncated(bpe):
    turns = [("system", "7"), ("human", "0123456789"), ("gpt", " XQXQXQXQ ")]
    keys = {"multi_turn_key": "c", "multi_turn_role_key": "from", "multi_turn_content_key": "value"}
    records = [{"c": [{"from": role, "value": text} for role, text in turns]}]
    dataset = {"chat_template": TEMPLATE, "truncate_to_msl": {"max_turn_length": 4}}
    found = run(bpe, records, "finetuning", "chat_read_hook", keys, dataset=dataset)
    assert decoded(found["data"]) == ["S7</s>U789</s>A«XQXQXQ</s>»"]


def test_the_end_of_a_turn(bpe):
    def rendered(template, **processing):
        options = {
            "dataset": {"chat_template": template},
            "processing": processing | {"max_seq_length": 64},
        }
        return decoded(
            run(
                bpe,
                [{"q": " 1", "a": 2}],
                "finetuning",
                "prompt_completion_chat_read_hook",
                PAIR,
                **options,
            )["data"]
        )[0]

    template = "{% for m in messages %}{{ m.content }}789Q{% endfor %}"
    assert rendered(template, end_of_turn_token="89") == "1789Q«2789»Q"
    assert rendered(template) == "1789Q«27»89Q"
    assert rendered(None, end_of_turn_token="<|im_end|>").endswith("assistant\n«2<|im_end|>»\n")


def test_regions_within_a_chat_turn(bpe, turns_hook):
    answer = {"type": "assistant", "content": [{"cot": "12", "include_tags": True}, {"text": "34"}]}
    records = [{"t": [{"type": "user", "content": [{"text": "0"}]}, answer]}]
    processing = {"semantic_loss_weight": {"cot": 0}, "max_seq_length": 40}
    found = run(
        bpe,
        records,
        "finetuning",
        dataset={"chat_template": TEMPLATE},
        processing=processing,
        **turns_hook,
    )
    assert decoded(found["data"]) == ["U0</s>A<cot>12</cot>«34</s>»"]


@pytest.mark.parametrize(
    ("record", "keys", "prompt"),
    [
        ({"good": "İ Assistant: 12", "bad": "İ Assistant: 3", "n": 5}, {}, "İ Assistant:"),
        (
            {
                side: [{"role": "user", "content": "7"}, {"role": "assistant", "content": text}]
                for side, text in (("good", "12"), ("bad", "3"))
            },
            {},
            "7",
        ),
        ({"p": "9" * 50, "good": "12", "bad": "3"}, {"prompt_key": "p"}, None),
    ],
)
def test_dpo(bpe, record, keys, prompt):
    keys = keys | {"chosen_key": "good", "rejected_key": "bad"}
    options = {"dataset": {"chat_template": TEMPLATE}, "processing": {"max_seq_length": 24}}
    data, decode = (
        run(bpe, [record], "dpo", "dpo_read_hook", keys, **options)["data"][0],
        reference(bpe).decode,
    )
    for (ids, mask, labels), answer in ((data[:3], "12</s>"), (data[3:], "3</s>")):
        assert decode(labels[mask == 1].tolist(), False) == answer
        assert (
            decode(ids[ids != PAD].tolist(), False)
            == (f"U{prompt}" if prompt else "9" * 19) + f"</s>A{answer}"
        )


def test_embeddings(wordpiece, turns_hook):
    auto, texts = AutoTokenizer.from_pretrained(wordpiece), sentences(4)
    expected = auto(
        texts, padding="max_length", truncation=True, max_length=16, return_tensors="np"
    )
    expected = np.stack(
        [expected["input_ids"], expected["attention_mask"], np.zeros((4, 16))], axis=1
    )
    records = [
        {"t": [{"type": "embedding", "content": t}, {"type": "id", "content": 7 + i}]}
        for i, t in enumerate(texts)
    ]
    found = run(wordpiece, records, "embedding_generation", **turns_hook)
    assert (found["data"].tolist(), found["id"].tolist()) == (
        expected.tolist(),
        [[7], [8], [9], [10]],
    )
    kinds = ["question", "context_negative", "context_positive", "context_negative"]
    turns = [{"type": kind, "content": text} for kind, text in zip(kinds, texts, strict=True)]
    found = run(wordpiece, [{"t": turns}] * 2, "embedding_training", **turns_hook)
    expected[[1, 3], 2] = 1
    assert found["data"].tolist() == [expected[0].tolist()] * 2
    assert found["context_data"].tolist() == [expected[[2, 1, 3]].transpose(1, 0, 2).tolist()] * 2
    uneven = [{"t": turns}, {"t": turns[:3]}]
    assert "line 2: the record has 2 contexts" in refusal(
        run, wordpiece, uneven, "embedding_training", **turns_hook
    )


GENERATOR = """
import numpy as np

class Halves:
    features = ["ids"]

    def __init__(self, params, tokenizer, eos_id, pad_id):
        self.size = params["processing"]["max_seq_length"] // params["dataset"]["mine"]
        self.tokenizer = tokenizer

    def encode(self, turns):
        ids = self.tokenizer(turns[0]["content"][0]["text"], add_special_tokens=False)["input_ids"]
        rows = np.array(ids[: len(ids) // self.size * self.size]).reshape(-1, self.size)
        notes = np.array([["ğ"]] * len(rows))
        return {"data": rows[:, None], "note": notes}, {"processed_files": 1}
"""


def test_a_token_generator(bpe):
    Path("mine.py").write_text(GENERATOR)
    options = {"setup": {"token_generator": "mine:Halves"}, "dataset": {"mine": 4}}
    found = run(bpe, ["012345678", "0", "9876"], "custom", **options)
    assert found["data"].tolist() == [[ids_of(bpe, text)] for text in ("0123", "4567", "9876")]
    assert (found["data"].dtype, found["note"].tolist()) == (np.int32, [["ğ"]] * 3)
    assert (params()["features"], params()["post-process"]["processed_files"]) == (["ids"], 3)


@pytest.fixture
def pictures():
    Path("a.png").touch()
    Path("b.png").touch()
    return {"is_multimodal": True, "num_patches": 2, "max_num_img": 2}


def test_packed_rows_have_each_images_own_positions(bpe, pictures):
    records = [{"i": name, "c": "0"} for name in ("a.png", "gone.png", "b.png", "a.png")]
    options = {"dataset": pictures | {"pack_sequences": True}}
    found = run(
        bpe,
        records,
        hook="pretraining_image_captions_hook",
        keys={"image_key": "i", "caption_key": "c"},
        **options,
    )
    assert found["img_path"].tolist() == [["a.png", "b.png"], ["a.png", "None"]]
    assert found["img_data_loc"].tolist() == [[[1, 2], [6, 7]], [[0, 1], [16, 16]]]
    assert np.flatnonzero(found["data"][0, 4]).tolist() == [1, 2, 6, 7]
    assert params()["corpusmill"]["skipped"] == {"missing-image": 1}


@pytest.mark.parametrize(
    ("hook", "keys", "expected"),
    [
        ("finetuning_llava_hook", LLAVA, "U<I>01</s>A«2</s>»"),
        ("finetuning_llava_hook", LLAVA | {"phase": 1}, "U<I></s>A«2</s>»"),
        ("finetuning_llava_hook_prompt_completion", LLAVA, "<s><I>01«2\n</s>»"),
        (
            "finetuning_image_captions_hook",
            {"image_key": "i", "caption_key": "text"},
            "<s><I>«3</s>»",
        ),
    ],
)
def test_multimodal_fine_tuning(bpe, pictures, hook, keys, expected):
    turns = [{"from": "human", "value": "0 <image>\n1"}, {"from": "gpt", "value": "2\n"}]
    dataset = pictures | {"use_single_image_token": True, "image_token": "<I>", "sep_token": None}
    options = {
        "dataset": dataset | {"chat_template": TEMPLATE},
        "processing": {"semantic_attention_mask": {"image": False}},
    }
    found = run(
        bpe,
        [{"i": {"path": "a.png"}, "c": turns, "text": "3"}],
        "finetuning",
        hook,
        keys,
        **options,
    )
    assert decoded(found["data"]) == [expected]
    assert (found["img_data_loc"].tolist(), found["data"][0, 3, :3].tolist()) == (
        [[[1], [16]]],
        [0, 1, 0],
    )
    assert params()["processing"]["vocab_size"] == 601


WRAPPER = """
from transformers import AutoTokenizer

class Wrapped:
    def __init__(self, path, shout=False):
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.shout, self.eos_token_id = shout, 3

    def __call__(self, text):
        return self.tokenizer(text.upper() if self.shout else text)
"""


@pytest.mark.medium
def test_other_ways_to_give_a_tokenizer(bpe):
    gpt2, texts = hub_tokenizer("openai-community/gpt2"), sentences(5)
    expected = run(gpt2, texts)["data"].tolist()
    vocab, merges = tokenizers.Tokenizer.from_file(str(gpt2)).model.save(".")
    for name, files in (
        ("gpt2", {"encoder_file": vocab, "vocab_file": merges}),
        ("neox", {"encoder_file": str(gpt2)}),
    ):
        processing = {"custom_tokenizer": f"{name}tokenizer", "tokenizer_params": files}
        assert run(None, processing=processing)["data"].tolist() == expected
    run(bpe, processing={"tokenizer_params": {"eos_token": "<mask>", "token": "secret"}})
    assert (params()["processing"]["eos_id"], "secret" in json.dumps(params())) == (4, False)
    Path("wrapper.py").write_text(WRAPPER)
    processing = {"custom_tokenizer": "wrapper:Wrapped", "tokenizer_params": {"path": str(bpe)}}
    assert decoded(run(None, ["01"], processing=processing)["data"]) == ["<s>«01<unk>»"]
    processing["tokenizer_params"]["shout"] = True
    assert "does not give the ids" in refusal(run, None, processing=processing)


def test_a_hook_named_with_a_dot_and_special_tokens(bpe):
    path = configure(
        bpe, ["0</s>1"], hook=f"{HOOKS}.text_read_hook", keys={"data_keys": {"text_key": "text"}}
    )
    for special_tokens, count in (("text", 1), ("parse", 2)):
        corpusmill.cerebras(path, special_tokens=special_tokens, quiet=True)
        assert (read_hdf5()["data"][0, 2] == EOS).sum() == count
