"""Tests of a whole `cerebras` job: its sources, splits, limits, reuse, kills and refusals."""

import dataclasses
import gzip
import io
import json
import tarfile
from collections import Counter
from pathlib import Path

import datasets
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd
from modelzoo import HOOKS, configure, decoded, params, read_hdf5, run
from msgspec.structs import replace
from support import (
    cli,
    files_in,
    kill,
    refusal,
    refused_command,
    sentences,
    start,
    wait_for,
    write_jsonl,
)

import corpusmill

ALONE = {"pack_sequences": False}
SMALL_FILES = {"read_chunk_size": 1, "write_chunk_size": 4}


def texts_in(folder="output"):
    return [text[4:-5] for text in decoded(read_hdf5(folder)["data"])]


def files_of(folder="output"):
    return files_in(folder, but=(".corpusmill-export.jsonl", "data_params.json"))


def test_every_format_in_the_order_of_the_paths(bpe, capsys):
    def line(text):
        return json.dumps({"body": text}).encode() + b"\n"

    Path("input/b").mkdir(parents=True)
    Path("input/a.jsonl.zst").write_bytes(zstd.compress(line("0")))
    Path("input/b/c.json.gz").write_bytes(
        gzip.compress(b'[{"body": "1"}, {"body": 2}, {"other": "x"}]')
    )
    with tarfile.open("input/c.jsonl.zst.tar", "w") as tar:
        member, data = tarfile.TarInfo("in.jsonl.zst"), zstd.compress(line("3") + line(None))
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
    pq.write_table(pa.table({"body": ["4"]}), "input/d.parquet")
    Path("input/e.txt").write_text("5\n\n6\n")
    Path("input/f.fasta").write_text(">x\n7\n8\n")
    Path("input/g.json").write_bytes(line("9"))
    corpusmill.cerebras(configure(bpe, keys={"text_key": "body"}, dataset=ALONE))
    assert texts_in() == [*"0123456", "78"]
    assert "Passed over input/g.json" in capsys.readouterr().err
    Path("one.list").write_text("input/e.txt\n")
    Path("two.list").write_text("\ninput/d.parquet\n")
    run(
        bpe,
        keys={"text_key": "body"},
        dataset=ALONE,
        setup={"metadata_files": "one.list, two.list"},
    )
    assert texts_in() == [*"456"]


def test_a_broken_line_stops_the_job_unless_it_may_be_skipped(bpe):
    configure(bpe, ["0"], dataset=ALONE)
    Path("input/in.jsonl").write_text('{"text": "0"}\n{"text": "1\n{"text": "2"}\n')
    assert "input/in.jsonl, line 2: not valid JSON" in refused_command(
        "cerebras", "--config", "config.yaml"
    )
    assert not Path("output").exists()
    run(bpe, dataset=ALONE, processing={"UNSAFE_skip_jsonl_decoding_errors": True})
    assert (texts_in(), params()["corpusmill"]["skipped"]) == (["0", "2"], {"invalid-json": 1})


def test_a_hugging_face_data_set_with_images(bpe):
    Path("hub/data").mkdir(parents=True)
    features = datasets.Features({"image": datasets.Image(), "caption": datasets.Value("string")})
    records = {
        "image": [PIL.Image.new("RGB", (2, 2), "red"), None, None],
        "caption": ["0", "1", "2"],
    }
    datasets.Dataset.from_dict(records, features).to_parquet("hub/data/train-0.parquet")
    data = {"type": "huggingface", "source": "hub", "split": "train[:2]", "cache_dir": "hf"}
    keys = {"image_key": "image", "caption_key": "caption"}
    options = {"setup": {"data": data, "image_dir": "images"}, "dataset": {"is_multimodal": True}}
    found = run(bpe, hook="pretraining_image_captions_hook", keys=keys, **options)
    assert found["img_path"].tolist() == [["0.png"], ["None"]]
    assert PIL.Image.open("images/0.png").getpixel((0, 0)) == (255, 0, 0)
    run(bpe, keys={"text_key": "caption"}, setup={"data": data}, dataset=ALONE)
    assert texts_in() == ["0", "1"]


def test_subsets_splits_and_lengths(bpe):
    for subset in "ab":
        write_jsonl(f"input/{subset}/in.jsonl", [f"{subset}{i}" for i in range(600)])
    contexts = {"MSL_List": [8, "0.5K"], "split_fractions": [1, 3]}
    splits = {
        "train": {"split_fraction": "3/4", "context_splits": contexts},
        "val": {"split_fraction": 0.25},
        "test": {"split_fraction": 0},
    }
    setup = {
        "data": {"type": "local", "source": "input", "top_level_as_subsets": True},
        "data_splits": splits,
    }
    run(bpe, setup=setup | {"data_splits_dir": "kept"}, dataset=ALONE)
    folders = {"train/msl_8": (8, 3 / 16), "train/msl_0.5K": (512, 9 / 16), "val": (16, 1 / 4)}
    found = {folder: texts_in(f"output/b/{folder}") for folder in folders}
    assert Counter(text for texts in found.values() for text in texts) == Counter(
        f"b{i}" for i in range(600)
    )
    for folder, (length, share) in folders.items():
        facts = params(f"output/b/{folder}")
        assert len(found[folder]) / 600 == pytest.approx(share, abs=0.06)
        assert (
            facts["processing"]["max_seq_length"],
            facts["post-process"]["processed_files"],
        ) == (length, len(found[folder]))
    assert params("output/a/test")["post-process"]["n_examples"] == 0
    assert run.result["documents_tokenized"] == 1200
    assert len(list(Path("kept").iterdir())) == 2
    setup["data"] = {"type": "local", "source": "input", "subsets": ["b"]}
    run(bpe, setup=setup, dataset=ALONE, processing={"split_seed": 1})
    assert texts_in("output/b/val") != found["val"]
    assert not Path("output/a").exists()


@pytest.mark.medium
def test_shuffling_and_processes(bpe):
    plain = run(bpe, sentences(300), processing=SMALL_FILES)["data"].tolist()
    processing = SMALL_FILES | {"shuffle": True, "shuffle_seed": 5}
    shuffled, files = run(bpe, processing=processing)["data"].tolist(), files_of()
    assert (sorted(shuffled), shuffled != plain) == (sorted(plain), True)
    assert "output_chunk_10.h5" in files
    for processes in (0, 3):
        run(
            bpe,
            processing=processing,
            setup={"processes": processes, "output_dir": f"out{processes}"},
        )
        assert files_of(f"out{processes}") == files
    assert run(bpe, processing=processing | {"shuffle_seed": 6})["data"].tolist() != shuffled


def test_another_length_or_objective_tokenizes_nothing_and_leaves_nothing_behind(
    bpe, forbid_tokenizing
):
    run(bpe, sentences(100), processing=SMALL_FILES)
    counters = params()["post-process"]
    forbid_tokenizing()
    run(bpe, processing=SMALL_FILES | {"resume_from_checkpoint": True, "write_in_batch": True})
    assert (params()["post-process"], run.result["files_written"]) == (counters, 0)
    data = run(bpe, processing={"max_seq_length": 64}, dataset={"use_vsl": True})["data"]
    assert (data.shape[1:], params()["post-process"]["n_examples"]) == ((5, 64), len(data))
    assert params()["post-process"]["vsl_packing_factor"] > 1


def test_a_token_limit_ends_with_a_document_and_spares_the_rest(bpe, monkeypatch):
    from corpusmill._integrations.modelzoo import command

    real = command.ensure_corpus

    def in_small_chunks(spec, *rest):
        return real(dataclasses.replace(spec, job=replace(spec.job, chunk_size=4000)), *rest)

    monkeypatch.setattr(command, "ensure_corpus", in_small_chunks)
    texts = [f"{i:03}" + "7" * (28 if i % 3 else 4) for i in range(900)]
    options = {
        "dataset": ALONE,
        "processing": {"token_limit": 16 * 102 - 3, "min_sequence_len": 10},
    }
    limited = run(bpe, texts, **options)["data"]
    assert run.result["documents_tokenized"] < 400
    assert params()["post-process"]["successful_files"] == 51
    options["processing"].pop("token_limit")
    assert limited.tolist() == run(bpe, **options)["data"][:102].tolist()
    assert params()["post-process"]["processed_files"] == 900
    options["processing"]["token_limit"] = 16 * 101
    assert len(run(bpe, **options)["data"]) == 102


@pytest.mark.kills
def test_a_killed_job_ends_as_an_unbroken_one(bpe):
    options = {"processing": SMALL_FILES | {"shuffle": True}}
    run(bpe, sentences(3000), setup={"output_dir": "unbroken"}, **options)
    configure(bpe, setup={"processes": 2}, **options)
    for count in (1, 60, 150):
        process = start("cerebras", "--config", "config.yaml")
        assert wait_for(
            lambda n=count: len(list(Path("output").glob("*.h5"))) >= n,
            lambda p=process: p.poll() is None,
        )
        kill(process)
        assert not Path("output/data_params.json").exists()
    Path("output/output_chunk_0.h5").write_bytes(b"")
    result = json.loads(cli("cerebras", "--config", "config.yaml", "--json").stdout)
    assert 0 < result["files_written"] < len(result["files"]) - 100
    assert files_of() == files_of("unbroken")
    assert params()["post-process"] == params("unbroken")["post-process"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"processing": {"max_seq_len": 8}},
            "processing.max_seq_len: there is no such key. Did you mean max_seq_length?",
        ),
        ({"dataset": {"use_ftfy": True}}, "dataset.use_ftfy: this key belongs under processing"),
        ({"datset": {}}, "Did you mean dataset?"),
        ({"setup": {"slurm": {"queue": "a"}}}, "Ray"),
        ({"setup": {"num_nodes": 2}}, "setup.num_nodes"),
        ({"setup": {"mode": "nlg"}}, "--ids-key"),
        ({"setup": {"mode": "pretrain"}}, "Choose one of pretraining"),
        ({"setup": {"output_dir": None}}, "setup.output_dir: this key is needed"),
        ({"setup": {"output_dir": "input"}}, "setup.output_dir input holds other files"),
        ({"setup": {"data": {"type": "local", "source": "gone"}}}, "gone does not exist"),
        ({"setup": {"data_splits": {"a": {"split_fraction": 0.5}}}}, "add up to 0.5"),
        ({"setup": {"data_splits": {"../a": {"split_fraction": 1}}}}, "becomes a folder"),
        ({"processing": {"semantic_loss_weight": {"text": 0.5}}}, "whole numbers"),
        ({"processing": {"custom_tokenizer": "gpt2tokenizer"}}, "either this or custom_tokenizer"),
        ({"processing": {"read_hook": f"{HOOKS}:text_hook"}}, "Did you mean text_read_hook?"),
        ({"processing": {"read_hook": "cerebras.examples:obelics_hook"}}, "Copy the function"),
        ({"processing": {"read_hook_kwargs": {"txt_key": "text"}}}, "Did you mean text_key?"),
        ({"processing": {"read_hook_kwargs": {"text_key": "body"}}}, "would be empty"),
        ({"processing": {"pad_id": 600}}, "processing.pad_id: the vocabulary has 600 ids"),
        ({"processing": {"min_sequence_len": 99}}, "gives no row"),
        ({"dataset": {"training_objective": "fim"}}, "dataset.fim_rate: fim needs this key"),
        (
            {"dataset": {"training_objective": "bert_pretraining", "use_vsl": True}},
            "dataset.use_vsl",
        ),
    ],
)
def test_refusals(bpe, changes, message):
    assert message in refusal(run, bpe, ["0123"], **changes)
    assert not Path("output").exists()


def test_a_hook_that_fails_fails_the_job(bpe):
    Path("own.py").write_text(
        "def turns(record, text_key):\n"
        "    return [{'content': [{'text': 1 / len(record[text_key])}]}]"
    )
    configure(bpe, ["0", ""], hook="own.turns")
    assert "line 2: the hook raised ZeroDivisionError" in refused_command(
        "cerebras", "--config", "config.yaml"
    )


def test_a_users_module_with_a_built_in_hooks_name(bpe, capsys):
    Path("data_preprocessing").mkdir()
    source = "def text_read_hook(record, **keys):\n    return [{'content': [{'text': '7'}]}]"
    Path("data_preprocessing/hooks.py").write_text(source)
    run(bpe, ["0"], hook="data_preprocessing.hooks:text_read_hook", dataset={"user_role": "Human:"})
    assert texts_in() == ["7"]
    assert "dataset.user_role has no effect" in capsys.readouterr().err


def test_plain_text_is_no_prompt_with_a_completion(bpe):
    Path("input").mkdir()
    Path("input/README.txt").write_text("Some notes")
    arguments = (
        "finetuning",
        "prompt_completion_text_read_hook",
        {"prompt_key": "q", "completion_key": "a"},
    )
    assert "README.txt, line 1: this is plain text" in refusal(run, bpe, None, *arguments)
