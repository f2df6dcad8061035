"""The keys under which plans, exports and tokenizers are stored, as version 0.1.0 computed them.

A key that changes makes users' stored work be done again. Mend the code, never the literal.
"""

import json
from pathlib import Path

import pytest
from modelzoo import configure
from support import ROOT, prepare, write_jsonl

import corpusmill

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


def plan_keys(folder):
    """A plan's name is the corpus's fingerprint, a hyphen and the key."""
    return sorted(path.stem.split("-")[1] for path in Path(folder).rglob("*.plan"))


def journal_key(folder):
    journal = Path(folder, ".corpusmill-export.jsonl")
    return json.loads(journal.read_text().splitlines()[0])["key"]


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
def test_the_key_of_a_plan(case, first_cuts):
    name, options = ROWS[case]
    prepared(name).rows(**options)
    assert plan_keys("corpus") == [PLAN_KEYS[case]]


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
def test_the_keys_of_an_export_and_its_plans(case, first_cuts):
    name, format, options = EXPORTS[case]
    corpusmill.export(prepared(name), format, "out", workers=1, quiet=True, **options)
    assert [journal_key("out"), *plan_keys("corpus")] == EXPORT_KEYS[case]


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
def test_the_keys_of_a_modelzoo_output_and_its_plans(case, monkeypatch):
    monkeypatch.setenv("CORPUSMILL_CACHE", str(Path("cache").absolute()))
    Path("own.py").write_text(OWN_CODE)
    Path("a.png").touch()
    config = configure(TOKENIZER, **{"records": TEXTS} | CONFIGURATIONS[case])
    corpusmill.cerebras(config, quiet=True)
    assert [journal_key("output"), *plan_keys("cache")] == MODELZOO_KEYS[case]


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


PLAN_KEYS = {
    "defaults": "b5282c3a94db142c316fcc7b0a8d6a53",
    "best-fit with a gap": "0a5eae7a493f8b56714845b38bff90fd",
    "dropped": "bf1b47ffe3dc6f082e69b8b2823706c9",
    "train": "c094e2c57753f65093dd02791177ec60",
    "train with none held out": "415dc33dd34cac1fc61b7dcb1bc16562",
    "validation": "3cf6b4893ef917cba9c619baf50c8349",
    "mlm": "1d8ee3ed327bed475a9d6fd04833e80c",
    "fim": "a5e4bb3e3fe6d6ec5ffc32b84cc5c652",
    "fim with own markers": "72b33dc3b078681a02b555f01e4da7a2",
    "examples": "845e2595eb4c0ee5a25fabd76c6e709f",
    "one field cut": "b1d1a362b6bb0208dbc58488720d3a80",
    "two fields cut": "f9f2a1acc62c2927e780e8e78490f000",
    "pairs": "a253b7ccc2fdb24f00fe559457d96018",
}
# In these two tables the journal's key comes first, and the plans' keys follow.
EXPORT_KEYS = {
    "hdf5": ["81b0230666f28a136c78b12b559f6cea", "377beb22a53630270161f632ad905d39"],
    "hdf5, mlm": ["ee42d214d0bea1df06c76377e4d76ce4", "565fb2e3b86cb0a235be0cbce123bf21"],
    "hdf5, fim": ["63651e2ce45c37cbddeba983f0db730f", "2a2a523f66af5d87d8bb24d84f4bc426"],
    "hdf5, pairs": ["fce7aa66a193782221ce234683efcb2f", "0dd562b8ca5219e1023b62b01afd1c03"],
    "hdf5, images": [
        "9dc4c2f8a5fbafc22f80c5cbbf24c394",
        "6ea5e1ed3153d9ce27552afceaea899b",
        "e4a72d4f8f39f268e15228576993b255",
    ],
    "parquet, cut": ["f7153dbf571194a4939eebc73a5580c3", "748c1490c106ec6590777386d8da5380"],
    "parquet, gap": ["cb072c71c48020dca2c9fdaaab83f58d", "6c6891ce14a7048a50a68e329ef3bd08"],
    "megatron": [
        "8a40e174aa9df9505b22f0c963609ea1",
        "633820f81d14678190f878cebf99d8f5",
        "af3d46bf0a04f4e7d721704cf028968c",
    ],
    "nanogpt": [
        "4ea2afd80212696bd03cb018406f7df6",
        "3993b137b899c177bef964e664dc329e",
        "5f27b733df32eba98b96c079a8beddd0",
    ],
    "llmc": [
        "1967557156fb78dea7b3c22e68c2e337",
        "ba0715ca8748b7ccfed3e97bba00a844",
        "c7661aca49e2e853232e440c45d4b02f",
    ],
    "sagemaker": ["44cbdf0f80f02330cc0dc1dbfbc35b70", "232620b586c9aa7264b59d50c5c6331d"],
}
MODELZOO_KEYS = {
    "packed": ["e53c024e137074e8b959e3177307a2ce", "ae62aa06f497ca54b7adc8c44c85703e"],
    "shuffled, short and inverted": [
        "0639175a9ea3015a56ad87037bfc251f",
        "d977bbb5c65d668e620c28e01a415525",
    ],
    "not packed": ["bc3fbca294aeff031f331f0c0c8c63fe", "0b56179cc00739c7229166d858778810"],
    "vsl": ["bd3d2b49dee41555a4bb5f3babb17c12", "b14b4002c9e9d51d27cccf82a55252a6"],
    "overlapping": ["1dfdec8a4df8ee6a728d5ea64133d85b", "f313398b69c2e3d33c2c9e0d59d0dcba"],
    "overlapping alone": ["2c2c26bd8050546588b8eaeeb7fc2d45", "4da94dd8afc2d784cc1cdcd36eeb63a4"],
    "fim": ["ea0c3ddaf8672b96d0536218a9a11e98", "0493f1ccd4faeea9b59653156a34754c"],
    "splits": [
        "ffb951e5412aae598282e6b9a0f05edf",
        "2f385b30fbb807bf74fd25d68fcb44a7",
        "3ae837cd5b0681ff134058ca15288632",
        "d657686358c96c671f33cb3f79841bd6",
        "dfce010f528d32b7fb40565e8171bda8",
    ],
    "mlm": ["14d018c8fcd3f72f0ee29a134732e5ad", "5b76ee184d7b0c4e948251be67953477"],
    "mlm, gathered": ["495e98d255607334f318e7ee65fa2b88", "5b76ee184d7b0c4e948251be67953477"],
    "mlm, vsl": ["ca1a6e63873c4d50052f8ce8de98ed17", "3ab199ea3ea8edb3e1be869585c75c20"],
    "bert": ["0c103a42bc2ec27b9b99a865bf7f3c65", "95e728f2348c38bb878f439eb4b3a0a9"],
    "bert, cut": ["f4cc10f2e32551fb947ce8423d97314c", "a15b4e4ad294fb4f2faba6dcddbc91da"],
    "images": ["2d8d31746dd9b92cb46ccce4b9401334", "c493dd0de011caf77a04455e4f8e6020"],
    "images as one token": ["16c696698259ebd802788c01dc6acb0d", "b24e00abbd84ec576926d5b529e3793a"],
    "fine-tuning": ["d69a7dc5548a0d730ac5988442d8cde1", "6315605549c04c7bf0a74311c460b66c"],
    "fine-tuning, vsl and cut": [
        "a8e33d8d3dbe6e326e6de0f17ede8424",
        "e14256da4b1de4ad0900669d7809f3dc",
    ],
    "dpo": ["b772bf9e5c602e1ce3b40044097d4976", "2d19720206b7bbd7c02b846f59767d6e"],
    "embedding training": ["5c813f666eaa67f5e0e57a7b2d8ce2a0", "5b76ee184d7b0c4e948251be67953477"],
    "embedding generation": [
        "ea3ffa70dbd9b175012a841a3287769b",
        "5b76ee184d7b0c4e948251be67953477",
    ],
    "token generator": ["ffd0f056a49a53d03be18d87c4409f40", "34dadee37758eb5b0c2ac23a0b00001f"],
}
TOKENIZER_KEYS = {
    "defaults": "7f2103482dd73837c7a4facee209a673",
    "all given": "943c4d90497ad5ff325c527441853385",
}
