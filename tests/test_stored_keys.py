"""Plans hold the pieces that version 0.1.0 planned, and tokenizers have the keys that it gave.

A plan is a cache, so its key may change. Its rows may not: stored runs go on with them.
"""

import json
from pathlib import Path

import pytest
from modelzoo import configure
from support import ROOT, prepare, write_jsonl

import corpusmill
from corpusmill._base.hashing import digest
from corpusmill._store.container import Container

TOKENIZER = ROOT / "tests" / "fixtures" / "format-1" / "tokenizer"
TEXTS = [f"The miller weighs {n} sacks." + " Then it rains." * (n % 4) for n in range(24)]
CORPORA = {
    "text": (TEXTS, {}),
    "marked": (
        [{"q": text, "a": "Yes."} for text in TEXTS],
        {"template": "{q}{a}", "train_on": "a"},
    ),
    "pairs": ([{"prompt": text, "chosen": " Yes.", "rejected": " No."} for text in TEXTS], {}),
    "images": (
        [{"i": "a.png", "c": text} for text in TEXTS],
        {"image_key": "i", "caption_key": "c", "image_positions": 2},
    ),
}


def prepared(name):
    records, options = CORPORA[name]
    Path("a.png").touch()
    return prepare(write_jsonl("in.jsonl", records), TOKENIZER, **options)


def plans_in(folder):
    """Hash the pieces and the rows' borders of each plan."""
    plans = map(Container, Path(folder).rglob("*.plan"))
    return sorted(digest(p.read("pieces").tolist(), p.read("rows").tolist())[:12] for p in plans)


FIM = {"objective": "fim", "fim_rate": 0.9, "fim_spm_rate": 0.25, "seed": 7}
ROWS = {
    "defaults": ("text", {}),
    "best-fit with a gap": ("text", {"seq_len": 32, "packing": "best-fit", "gap": 3}),
    "dropped": ("text", {"packing": "none", "too_long": "drop"}),
    "train": ("text", {"split": "train", "min_tokens": 3, "dedupe": True}),
    "train with none held out": ("text", {"split": "train", "validation_fraction": 0}),
    "validation": ("text", {"split": "validation", "validation_fraction": 1e-5}),
    "mlm": ("text", {"objective": "mlm", "seed": 3, "whole_word": True}),
    "fim": ("text", FIM),
    "fim with own markers": ("text", FIM | {"fim_token": ["<mask>", "▁<S'>", "<｜ğ｜>"]}),
    "examples": ("marked", {"packing": "best-fit"}),
    "one field cut": ("marked", {"packing": "none", "cut_field": "q", "cut_side": "end"}),
    "two fields cut": ("marked", {"packing": "none", "cut_field": ["q", "a"]}),
    "pairs": ("pairs", {}),
}


@pytest.mark.parametrize("case", ROWS)
def test_the_plan_of_rows(case, first_cuts):
    name, options = ROWS[case]
    prepared(name).rows(**options)
    assert plans_in("corpus") == ROW_PLANS[case]


SELECTED = {"min_tokens": 3, "dedupe": True, "validation_fraction": 0.3}
MLM = {"objective": "mlm", "mask_probability": 0.3, "whole_word": True, "packing": "best-fit"}
CUT = {"too_long": "cut", "cut_side": "end", "cut_field": "q"}
EXPORTS = {
    "hdf5": ("text", "hdf5", {}),
    "hdf5, mlm": ("text", "hdf5", MLM | {"seq_len": 32}),
    "hdf5, fim": ("text", "hdf5", FIM | {"fim_token": ["<a>", "<b>", "<c>"]}),
    "hdf5, pairs": ("pairs", "hdf5", {"seq_len": 64}),
    "hdf5, images": ("images", "hdf5", {"seq_len": 64}),
    "parquet, cut": ("marked", "parquet", CUT | {"seq_len": 16, "shard_tokens": 200}),
    "parquet, gap": ("text", "parquet", {"packing": "best-fit", "gap": 2, "split": "train"}),
    "megatron": ("text", "megatron", SELECTED | {"shuffle": True, "seed": 5}),
    "nanogpt": ("text", "nanogpt", {"validation_fraction": 0.3}),
    "llmc": ("text", "llmc", {}),
    "sagemaker": ("text", "sagemaker", {"seq_len": 32}),
}


@pytest.mark.parametrize("case", EXPORTS)
def test_the_plans_of_an_export(case, first_cuts):
    name, format, options = EXPORTS[case]
    corpusmill.export(prepared(name), format, "out", workers=1, quiet=True, **options)
    assert plans_in("corpus") == EXPORT_PLANS[case]


OWN_CODE = """
import numpy as np

def turns(record, **keys):
    return record["turns"]

class Lengths:
    features = ["length", "it's"]

    def __init__(self, params, tokenizer, eos_id, pad_id):
        pass

    def encode(self, turns):
        return {"data": np.array([[[len(turns[0]["content"][0]["text"])]]])}, {}
"""


def with_turns(mode, **contents):
    records = [{"turns": [{"type": kind, "content": text} for kind, text in contents.items()]}]
    return {"records": records, "mode": mode, "hook": "own:turns", "keys": {"turns_key": "turns"}}


FINE_TUNING = {
    "records": CORPORA["marked"][0],
    "mode": "finetuning",
    "hook": "prompt_completion_text_read_hook",
    "keys": {"prompt_key": "q", "completion_key": "a"},
    "processing": {"max_seq_length": 32},
}
MARKERS = {"fim_prefix_tok": "<s>", "fim_middle_tok": "<unk>", "fim_suffix_tok": "<mask>"}
CONFIGURATIONS = {
    "packed": {},
    "shuffled, short and inverted": {
        "processing": {"shuffle": True, "shuffle_seed": 4, "seed": 9, "short_seq_prob": 0.25}
        | {"inverted_mask": True, "eos_id": 3, "pad_id": 4, "token_limit": 100}
    },
    "not packed": {"dataset": {"pack_sequences": False}, "processing": {"min_sequence_len": 5}},
    "vsl": {"dataset": {"use_vsl": True}},
    "overlapping": {"dataset": {"split_text_to_tokenize": True}},
    "overlapping alone": {"dataset": {"split_text_to_tokenize": True, "pack_sequences": False}},
    "fim": {
        "dataset": MARKERS | {"training_objective": "fim", "fim_rate": 0.9, "spm_rate": 0.0},
        "processing": {"seed": 2},
    },
    "splits": {
        "setup": {
            "data_splits": {"a": {"split_fraction": 0.75}, "b": {"split_fraction": 0.25}},
            "context_splits": {"MSL_List": [16, 32], "split_fractions": ["1/3", "2/3"]},
        }
    },
    "mlm": {"dataset": {"training_objective": "mlm"}},
    "mlm, gathered": {
        "dataset": {"training_objective": "mlm", "mlm_with_gather": True, "mlm_fraction": 0.25}
        | {"ignore_index": -1, "excluded_tokens": ["<mask>"]}
    },
    "mlm, vsl": {"dataset": {"training_objective": "mlm", "use_vsl": True}},
    "bert": {"dataset": {"training_objective": "bert_pretraining"}},
    "bert, cut": {"dataset": {"training_objective": "bert_pretraining", "truncate_to_msl": True}},
    "images": {
        "records": CORPORA["images"][0],
        "hook": "pretraining_image_captions_hook",
        "keys": {"image_key": "i", "caption_key": "c"},
        "dataset": {"is_multimodal": True, "num_patches": 2, "max_num_img": 3},
    },
    "images as one token": {
        "records": CORPORA["images"][0],
        "hook": "pretraining_image_captions_hook",
        "keys": {"image_key": "i", "caption_key": "c"},
        "dataset": {"is_multimodal": True, "use_single_image_token": True},
    },
    "fine-tuning": FINE_TUNING,
    "fine-tuning, vsl and cut": FINE_TUNING
    | {"dataset": {"use_vsl": True, "truncate_to_msl": {"max_turn_length": 4}}},
    "dpo": {
        "records": CORPORA["pairs"][0],
        "mode": "dpo",
        "hook": "dpo_read_hook",
        "keys": {"prompt_key": "prompt", "chosen_key": "chosen", "rejected_key": "rejected"},
        "dataset": {"max_prompt_length": 8},
    },
    "embedding training": with_turns(
        "embedding_training", question="Who?", context_positive="He.", context_negative="It."
    ),
    "embedding generation": with_turns("embedding_generation", embedding="The miller", id=7),
    "token generator": {"mode": "custom", "setup": {"token_generator": "own:Lengths"}},
}


@pytest.mark.parametrize("case", CONFIGURATIONS)
def test_the_plans_of_a_modelzoo_output(case, monkeypatch):
    monkeypatch.setenv("CORPUSMILL_CACHE", str(Path("cache").absolute()))
    Path("own.py").write_text(OWN_CODE)
    Path("a.png").touch()
    config = configure(TOKENIZER, **{"records": TEXTS} | CONFIGURATIONS[case])
    corpusmill.cerebras(config, quiet=True)
    assert plans_in("cache") == MODELZOO_PLANS[case]


TOKENIZERS = {
    "defaults": {},
    "all given": {"kind": "wordpiece", "vocab_size": 300, "lowercase": True, "language": "tr"}
    | {"sample_size": "1MB", "add_token": "<x>", "seed": 1, "format": "jsonl", "normalize": "NFC"},
}


@pytest.mark.parametrize("case", TOKENIZERS)
def test_the_key_of_a_trained_tokenizer(case):
    text = write_jsonl("in.jsonl", TEXTS)
    corpusmill.train_tokenizer(text, "out", quiet=True, **TOKENIZERS[case])
    stored = json.loads(Path("out/corpusmill-tokenizer.json").read_text())
    assert stored["key"] == TOKENIZER_KEYS[case]


ROW_PLANS = {
    "defaults": ["57401d280b35"],
    "best-fit with a gap": ["18c7495c9851"],
    "dropped": ["6ecd02dc1282"],
    "train": ["57401d280b35"],
    "train with none held out": ["57401d280b35"],
    "validation": ["79ccf48da67a"],
    "mlm": ["57401d280b35"],
    "fim": ["e05fd89e131b"],
    "fim with own markers": ["e05fd89e131b"],
    "examples": ["f74242121bd4"],
    "one field cut": ["f09319c780b7"],
    "two fields cut": ["f09319c780b7"],
    "pairs": ["d5d39adadff5"],
}
EXPORT_PLANS = {
    "hdf5": ["57401d280b35"],
    "hdf5, mlm": ["c0a707d0a859"],
    "hdf5, fim": ["e05fd89e131b"],
    "hdf5, pairs": ["d5d39adadff5"],
    "hdf5, images": ["e1f03eb5d9f9", "e1f03eb5d9f9"],
    "parquet, cut": ["e961fecabf5d"],
    "parquet, gap": ["57401d280b35"],
    "megatron": ["1e5be656b8f1", "8f3759967344"],
    "nanogpt": ["1e5be656b8f1", "8f3759967344"],
    "llmc": ["11d18cefa3e4", "8775b463e995"],
    "sagemaker": ["50b8e36717db"],
}
MODELZOO_PLANS = {
    "packed": ["f8739d99ddf5"],
    "shuffled, short and inverted": ["f8739d99ddf5"],
    "not packed": ["bc7ec2c6ea16"],
    "vsl": ["f99f1692071a"],
    "overlapping": ["58552f16b0ed"],
    "overlapping alone": ["5c7ffca1ad91"],
    "fim": ["e9aaa303f5b9"],
    "splits": ["0435782fee32", "10236b071037", "2d887464a336", "f86dc9b709e5"],
    "mlm": ["00757d5ad8a1"],
    "mlm, gathered": ["00757d5ad8a1"],
    "mlm, vsl": ["d9976516b707"],
    "bert": ["3148d8bfece2"],
    "bert, cut": ["cba2e40b8451"],
    "images": ["756faa84dee7"],
    "images as one token": ["711ca53fd915"],
    "fine-tuning": ["a2aa3f20b14e"],
    "fine-tuning, vsl and cut": ["a2aa3f20b14e"],
    "dpo": ["9a293bdd435d"],
    "embedding training": ["a35ae6f75a2b"],
    "embedding generation": ["7641de5ce6a2"],
    "token generator": ["0db6899182c8"],
}
TOKENIZER_KEYS = {
    "defaults": "7f2103482dd73837c7a4facee209a673",
    "all given": "943c4d90497ad5ff325c527441853385",
}
