"""Comparisons with files that ModelZoo itself wrote.

Where such a file shows one of its faults, a test checks the correction and compares the rest.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from modelzoo import params, read_hdf5
from support import cli, hub_tokenizer, reference

import corpusmill

EQUAL = [
    "fasta",
    "finetune_chat",
    "finetune_prompt_completion",
    "finetune_vsl",
    "multimodal_finetune",
    "multimodal_pretrain",
    "pretrain_unpacked",
    "pretrain_vsl",
    "txt_ftfy_wikitext",
]
GPT2_EOS, SMOL_EOS = 50256, 2


@pytest.fixture
def case(shared):
    def run(name):
        shutil.copytree(shared.parent / "compat/cerebras-cases" / name, ".", dirs_exist_ok=True)
        config = yaml.safe_load(Path("config.yaml").read_text())
        run.tokenizer = reference(
            hub_tokenizer(config["processing"]["huggingface_tokenizer"]).parent
        )
        corpusmill.cerebras("config.yaml", quiet=True)
        theirs = json.loads(Path("expected.json").read_text())
        return read_hdf5(), {key: np.array(values) for key, values in theirs.items()}

    return run


def documents(tokenizer):
    texts = [
        json.loads(line)["text"].strip()
        for line in Path("input/docs.jsonl").read_text().splitlines()
    ]
    return [tokenizer.encode(text).ids for text in texts if text]


def tokens(data):
    return [[row[0, 0], *row[2, row[1] == 1]] for row in data]


@pytest.mark.parametrize("name", EQUAL)
def test_equal(case, name):
    ours, theirs = case(name)
    assert {key: v.tolist() for key, v in ours.items()} == {
        key: v.tolist() for key, v in theirs.items()
    }
    assert ours["data"].dtype == np.int32


def test_packed_documents_are_separated_and_no_token_is_overwritten(case):
    ours, theirs = case("pretrain_packed")
    stream = [id for ids in documents(case.tokenizer) for id in [*ids, GPT2_EOS]]
    lost = params()["corpusmill"]["left_out"].get("short-row", {"tokens": -1})["tokens"] + 1
    assert tokens(ours["data"]) == [stream[at : at + 33] for at in range(0, len(stream) - lost, 33)]
    assert lost < 10
    first = stream.index(GPT2_EOS)
    assert (ours["data"][0, :, : first - 1] == theirs["data"][0, :, : first - 1]).all()


def test_split_text_keeps_its_last_row(case):
    ours, theirs = case("pretrain_packed_split_text")
    assert ours["data"][:-1].tolist() == theirs["data"].tolist()
    stream = [id for ids in documents(case.tokenizer) for id in [*ids, GPT2_EOS]]
    assert tokens(ours["data"])[-1] == stream[32 * len(theirs["data"]) :]


def test_a_truncated_answer_keeps_its_eos(case):
    ours, theirs = (found["data"] for found in case("finetune_chat_truncate"))
    assert ours[[0, 2]].tolist() == theirs[[0, 2]].tolist()
    assert np.argwhere(ours[1] != theirs[1]).tolist() == [[0, 62], [2, 61]]
    assert (ours[1, 1, 61], ours[1, 2, 61]) == (1, SMOL_EOS)


def test_the_dpo_mask_has_no_extra_position(case):
    ours, theirs = (found["data"] for found in case("dpo"))
    for mask in (mask for row in theirs for mask in (row[1], row[4])):
        mask[np.flatnonzero(mask)[-1]] = 0
    assert ours.tolist() == theirs.tolist()
    counters = params()["post-process"]
    assert (counters["loss_valid_tokens"], counters["num_tokens"]) == (
        ours[:, [1, 4]].sum(),
        ours.size,
    )


def test_mlm(case):
    ours, theirs = case("pretrain_mlm")
    assert (ours["data"][:, 1] == theirs["data"][:, 1]).all()
    assert (ours["labels"][:, 2] == theirs["labels"][:, 2]).all()

    def unmasked(found):
        ids = found["data"][:, 0].copy()
        for row, (labels, places, weights) in zip(ids, found["labels"], strict=True):
            assert (np.diff(places[weights == 1]) > 0).all()
            assert (labels[weights == 0] == -100).all()
            row[places[weights == 1]] = labels[weights == 1]
        return ids.tolist()

    assert unmasked(ours) == unmasked(theirs)
    assert (ours["data"][:, 0] == 103).sum() > ours["labels"][:, 2].sum() / 2


def test_fim_stays_within_documents_and_loses_no_text(case):
    ours, theirs = case("pretrain_fim")
    assert ours["data"].shape[1:] == theirs["data"].shape[1:]
    markers = [
        case.tokenizer.token_to_id(name) for name in ("<repo_name>", "<filename>", "<file_sep>")
    ]
    pieces, orders = [], set()
    for row in map(np.array, tokens(ours["data"])):
        for piece in (p.tolist() for p in np.split(row, np.flatnonzero(row == SMOL_EOS) + 1)):
            if markers[0] in piece:
                _, second, third = map(piece.index, markers)
                orders.add(second == 1)
                piece = piece[1:second] + piece[third + 1 : -1] + piece[second + 1 : third]
            pieces.append([id for id in piece if id != SMOL_EOS])
    whole = documents(case.tokenizer)
    stream, lost = [id for ids in whole for id in ids], params()["corpusmill"]["left_out"]
    found = [id for piece in pieces for id in piece]
    assert found == stream[: len(stream) - lost.get("short-row", {"tokens": 0})["tokens"]]
    assert set(np.cumsum(list(map(len, whole)))[:-1]) <= set(np.cumsum(list(map(len, pieces))))
    assert orders == {True, False}


@pytest.mark.medium
def test_the_command_and_its_counters(case):
    ours, _ = case("finetune_prompt_completion")
    assert "Up to date: output" in cli("cerebras", "--config", "config.yaml").stderr
    found, data = params(), ours["data"]
    assert found["features"] == ["input_ids", "attention_mask", "labels"]
    assert [found["processing"][key] for key in ("eos_id", "pad_id", "vocab_size")] == [
        GPT2_EOS,
        GPT2_EOS,
        50257,
    ]
    records = [json.loads(line) for line in Path("input/pairs.jsonl").read_text().splitlines()]
    size = sum(len(r["q"] + r["a"]) for r in records if r["a"])
    pads = int((data[:, 0] == GPT2_EOS).sum())
    assert found["post-process"] == {
        "n_examples": 5,
        "num_tokens": 160,
        "num_pad_tokens": pads,
        "non_pad_tokens": 160 - pads,
        "loss_valid_tokens": data[:, 1].sum(),
        "num_masked_tokens": 160 - data[:, 1].sum(),
        "processed_files": 7,
        "successful_files": 5,
        "discarded_files": 2,
        "total_raw_docs": 8,
        "raw_docs_skipped": 1,
        **{
            f"{when}_{unit}_count": size
            for when in ("raw", "normalized")
            for unit in ("chars", "bytes")
        },
        **{f"average_{unit}_per_sequence": -(-size // 5) for unit in ("chars", "bytes")},
    }
