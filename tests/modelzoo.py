"""Helpers for running ModelZoo configurations and reading what they write."""

import json
import re
from pathlib import Path

import h5py
import numpy as np
import yaml
from support import reference, write_jsonl

import corpusmill

HOOKS = "cerebras.modelzoo.data_preparation.data_preprocessing.hooks"


def read_hdf5(folder="output"):
    """Return each dataset's rows from all files, in the numeric order of the files' names."""
    paths = sorted(
        Path(folder).glob("*.h5"), key=lambda p: list(map(int, re.findall(r"\d+", p.stem)))
    )
    found = {}
    for path in paths:
        with h5py.File(path) as file:
            for name, data in file.items():
                assert (len(data), data.compression, data.chunks[0]) == (
                    file.attrs["n_examples"],
                    "gzip",
                    1,
                )
                found.setdefault(name, []).append(
                    data.asstr()[:] if data.dtype == object else data[:]
                )
    return {name: np.concatenate(arrays) for name, arrays in found.items()}


def params(folder="output"):
    return json.loads(Path(folder, "data_params.json").read_text())


def configure(
    tokenizer, records=None, mode="pretraining", hook="text_read_hook", keys=None, **changes
):
    """Write config.yaml, and the records to input/. `changes` update its sections."""
    if records is not None:
        write_jsonl("input/in.jsonl", records)
    config = {
        "setup": {
            "data": {"type": "local", "source": "input"},
            "mode": mode,
            "output_dir": "output",
            "processes": 1,
        },
        "processing": {
            "huggingface_tokenizer": tokenizer and str(tokenizer),
            "max_seq_length": 16,
            "min_sequence_len": 2,
            "read_hook": hook if "." in hook or ":" in hook else f"{HOOKS}:{hook}",
            "read_hook_kwargs": keys or {"text_key": "text"},
        },
    }
    for section, values in changes.items():
        config[section] = config.get(section, {}) | values
    Path("config.yaml").write_text(yaml.safe_dump(config))
    return "config.yaml"


def run(*args, **kwargs):
    """Run a configuration and return its datasets. `run.result` is the command's result."""
    run.result = corpusmill.cerebras(configure(*args, **kwargs), quiet=True)
    return read_hdf5()


def windows(data, pad):
    """Return the tokens that each causal row was shifted from. None may end in the pad id."""
    sizes = [np.flatnonzero((row[2] != pad) | (row[1] != 0)).max() + 1 for row in data]
    assert all((row[0, 1:n] == row[2, : n - 1]).all() for row, n in zip(data, sizes, strict=True))
    return [[int(row[0, 0]), *row[2, :n].tolist()] for row, n in zip(data, sizes, strict=True)]


def decoded(data, pad=1):
    """Return each causal row as text, with the labels that are trained on marked «so»."""
    decode, texts = reference.__wrapped__("output/.tokenizer").decode, []
    for row, ids in zip(data, windows(data, pad), strict=True):
        pairs = zip(ids, [0, *row[1]], strict=False)
        texts.append(
            "".join(
                f"«{decode([i], False)}»" if w else decode([i], False) for i, w in pairs
            ).replace("»«", "")
        )
    return texts
