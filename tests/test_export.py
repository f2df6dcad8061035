"""Each export, read back by its trainer's own reader or by the published layout."""

import gzip
import json
import shutil
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import get_args

import datasets
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from modelzoo import decoded, params, read_hdf5, windows
from support import (
    ROOT,
    cli,
    files_in,
    flip_a_byte,
    hub_tokenizer,
    prepare,
    refusal,
    refused_command,
)

import corpusmill
from corpusmill._base.console import Console
from corpusmill._export import command, streams
from corpusmill._export.folder import ExportFolder
from corpusmill._export.outputs import SplitOutputs, SummaryFile
from corpusmill._export.settings import ExportFormat
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.inventory import verify

BOS, PAD, EOS = 0, 1, 2
FORMATS = ["hdf5", "megatron", "parquet", "nanogpt", "llmc", "sagemaker"]
MASKED = [{"prompt": f"{i:03}:", "completion": "7" * (1 + i % 5)} for i in range(40)]


@pytest.fixture
def corpus(corpus_path, monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK_TOKENS", 9000)
    return corpusmill.open(corpus_path)


def export(corpus, format, out="output", **options):
    return corpusmill.export(corpus, format, out, quiet=True, **options)


def framed(corpus):
    return [[BOS, *ids.tolist(), EOS] for ids in corpus]


def split_at(ids, id, after):
    return [part.tolist() for part in np.split(ids, np.flatnonzero(ids == id) + after) if len(part)]


def files_of(folder):
    return files_in(folder, but=(".corpusmill-export.jsonl",))


def wide(bpe):
    return prepare(
        [{"text": "a <70000>"}],
        bpe,
        "wide",
        add_token=[f"<{i}>" for i in range(600, 70001)],
        special_tokens="parse",
        engine="reference",
    )


def megatron_reader(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    return IndexedDataset(prefix)


def documents_in(prefix):
    read = megatron_reader(prefix)  # Its arrays are views of a memory map that closes with it.
    return [read[i].tolist() for i in range(len(read))]


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore")
def test_megatron(corpus, bpe):
    export(corpus, "megatron", split="all")
    read = megatron_reader("output/train")
    assert documents_in("output/train") == framed(corpus)
    assert (read.document_indices.tolist(), read[0].dtype) == (
        list(range(len(corpus) + 1)),
        np.uint16,
    )
    export(corpus, "megatron", "split", shuffle=True, validation_fraction=0.1)
    sides = [documents_in(f"split/{name}") for name in ("train", "val")]
    assert sorted(sides[0] + sides[1]) == sorted(framed(corpus))
    assert (sides[0][:5] != framed(corpus)[:5], 0.05 < len(sides[1]) / len(corpus) < 0.15) == (
        True,
        True,
    )
    export(wide(bpe), "megatron", "large")
    assert documents_in("large/train")[0][-2:] == [70000, EOS]


@pytest.mark.filterwarnings("ignore")
def test_megatron_offsets_beyond_two_to_the_31(bpe, monkeypatch):
    """The index is really written, and a sparse file stands in for the ids."""
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.corpora.synthetic import write_index

    write_index("large", str(bpe), documents=3000, median=10**6, per_chunk=1000)
    monkeypatch.setattr(streams.DocumentStream, "blocks", lambda *args: iter(()))
    corpus = corpusmill.open("large")
    export(corpus, "megatron")
    size = 2 * (corpus.tokens + 2 * len(corpus))
    with open("output/train.bin", "r+b") as file:
        file.seek(size - 2)
        file.write(struct.pack("<H", 77))
    read = megatron_reader("output/train")
    assert size > 2**33
    assert (
        read.index.sequence_pointers[1:]
        == 2 * np.cumsum(read.sequence_lengths[:-1], dtype=np.int64)
    ).all()
    assert read[2999][-1] == 77


@pytest.mark.medium
def test_nanogpt(corpus, bpe):
    export(corpus, "nanogpt")
    train, val = (
        split_at(np.memmap(f"output/{name}.bin", np.uint16, "r"), EOS, 1)
        for name in ("train", "val")
    )
    assert train == [ids for ids in framed(corpus) if ids not in val]
    assert sorted(train + val) == sorted(framed(corpus))
    assert "none above 65,535" in refusal(export, wide(bpe), "nanogpt", "large")


@pytest.mark.medium
def test_llmc(corpus, bpe):
    def read(path, dtype):
        head, ids = np.fromfile(path, np.int32, 256), np.fromfile(path, dtype, offset=1024)
        assert head[2:].tolist() == [len(ids)] + [0] * 253
        return head[:2].tolist(), ids

    export(corpus, "llmc", validation_fraction=0, shard_tokens=20_000)
    heads, parts = zip(
        *(read(path, np.uint16) for path in sorted(Path("output").glob("train_*.bin"))), strict=True
    )
    assert (len(heads) > 3, heads[-1]) == (True, [20240520, 1])
    assert split_at(np.concatenate(parts), EOS, 0) == [[EOS, *ids.tolist()] for ids in corpus]
    export(wide(bpe), "llmc", "large", validation_fraction=0)
    head, ids = read("large/train_000000.bin", np.uint32)
    assert (head, ids[-1]) == ([20240801, 7], 70000)


def test_llmc_when_a_template_writes_eos_before_its_end(bpe):
    export(prepare([{"a": "0"}], bpe, template="{a}</s>\n"), "llmc", validation_fraction=0)
    expected = [EOS, *corpusmill.open("corpus")[0]]
    assert np.fromfile("output/train_000000.bin", np.uint16, offset=1024).tolist() == expected


@pytest.mark.medium
def test_sagemaker(corpus):
    export(corpus, "sagemaker", seq_len=64, shard_tokens=20_000, validation_fraction=0.2)
    for split in ("train", "validation"):
        files = [
            gzip.decompress(p.read_bytes()).splitlines()
            for p in sorted(Path("output", split).glob("*.json.gz"))
        ]
        rows = corpus.rows(64, split=split, validation_fraction=0.2)
        expected = [
            {name: row[name].tolist() for name in ("input_ids", "attention_mask")} for row in rows
        ]
        assert [json.loads(line) for lines in files for line in lines] == expected
        assert max(map(len, files)) - min(map(len, files)) <= 1


def loaded(folder="output"):
    return datasets.load_dataset(folder, cache_dir="hf")


def tiny_model():
    config = transformers.GPT2Config(
        vocab_size=600, n_layer=1, n_embd=16, n_head=2, bos_token_id=0, eos_token_id=2
    )
    return transformers.GPT2LMHeadModel(config)


TRAINING = {
    "output_dir": "trained",
    "max_steps": 2,
    "use_cpu": True,
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
}


@pytest.mark.medium
@pytest.mark.parametrize("objective", ["causal", "mlm", "fim"])
def test_parquet_holds_the_rows(corpus, objective):
    options = {"seq_len": 48, "objective": objective, "validation_fraction": 0.1}
    export(corpus, "parquet", shard_tokens=30_000, shuffle=True, seed=3, **options)
    for split, data in loaded().items():
        rows = list(corpus.rows(split=split, seed=3, **options).shuffled())
        names = rows[0].keys() - ({"attention_mask"} if objective != "mlm" else set())
        assert set(data.column_names) == {*names, "seq_lengths"}
        assert all(data[name][:] == [row[name].tolist() for row in rows] for name in names)
    assert list(loaded()) == ["train", "validation"]


@pytest.mark.filterwarnings("ignore")
def test_trainer_and_trl_take_parquet_as_it_is(bpe):
    import trl

    corpus, tokenizer = prepare(MASKED, bpe), transformers.AutoTokenizer.from_pretrained(bpe)
    export(corpus, "parquet", seq_len=32, packing="best-fit")
    data, rows = loaded()["train"], corpus.rows(32, packing="best-fit")
    trainer = transformers.Trainer(
        tiny_model(), transformers.TrainingArguments(**TRAINING), train_dataset=data
    )
    assert trainer.train().training_loss > 0
    trainer = trl.SFTTrainer(
        tiny_model(), trl.SFTConfig(**TRAINING), train_dataset=data, processing_class=tokenizer
    )
    batch, row = trainer.data_collator([trainer.train_dataset[len(rows) - 1]]), rows[-1]
    assert batch["labels"][0].tolist() == row["labels"].tolist()
    assert (batch["position_ids"][0].numpy() == row["position_ids"])[
        row["attention_mask"] == 1
    ].all()


@pytest.mark.filterwarnings("ignore")
def test_packed_documents_stay_apart_under_trainer(bpe):
    export(prepare(MASKED, bpe), "parquet", seq_len=32, packing="best-fit")
    arguments = transformers.TrainingArguments(**TRAINING)
    trainer = transformers.Trainer(tiny_model(), arguments, train_dataset=loaded()["train"])
    batch, model = next(iter(trainer.get_train_dataloader())), trainer.model.eval()
    first, second = torch.nonzero(batch["position_ids"][0] == 0)[1:3, 0].tolist()
    alone = model(input_ids=batch["input_ids"][:1, first:second]).logits
    torch.testing.assert_close(model(**batch).logits[:1, first:second], alone)


@pytest.mark.parametrize("format", FORMATS)
def test_one_side_of_a_split_leaves_the_other_in_place(corpus, format):
    def files(out):
        return files_in(out, but=[".corpusmill-export.jsonl"])

    options = {"validation_fraction": 0.1, "workers": 1}
    export(corpus, format, "both", **options)
    for split in ("train", "validation"):
        export(corpus, format, split=split, **options)
    assert files("output") == files("both")
    for out in ("output", "both"):
        export(corpus, format, out, split="validation", **options)
        assert export(corpus, format, out, split="validation", **options)["files_written"] == 0
    assert export(corpus, format, split="train", **options)["files_written"] == 0
    assert files("output") == files("both")

    # This validation side would overlap the training side that is there.
    for out in ("output", "alone"):
        export(corpus, format, out, split="validation", validation_fraction=0.2, workers=1)
    assert files("output") == files("alone")


def test_a_small_corpus_gets_the_validation_file_that_its_trainer_needs(bpe):
    corpus = prepare([{"text": f"The class {number}"} for number in range(12)], bpe)
    assert export(corpus, "nanogpt")["files"] == ["train.bin", "val.bin"]
    assert "No document" in refusal(export, corpus, "nanogpt", validation_fraction=1e-6)


def test_a_users_file_under_a_name_of_the_next_export_is_refused(corpus):
    export(corpus, "megatron")
    Path("output/val.bin").write_text("mine")
    before = files_in("output")
    assert "val.bin is not part" in refusal(export, corpus, "nanogpt")
    assert files_in("output") == before


@pytest.mark.filterwarnings("ignore")
def test_trls_dpo_trainer_takes_pairs(bpe):
    import trl

    corpus = prepare(
        [{"prompt": f"{i}:", "chosen": " the name", "rejected": " çay"} for i in range(8)],
        hub_tokenizer("openai-community/gpt2"),
    )
    export(corpus, "parquet", seq_len=32)
    data, tokenizer = (
        loaded()["train"],
        transformers.AutoTokenizer.from_pretrained(corpus.tokenizer_path),
    )
    assert (data[0]["prompt"], data[0]["rejected"]) == ("0:", " çay<|endoftext|>")
    row = corpus.rows(32)[0]
    assert (
        data[0]["prompt_ids"] + data[0]["chosen_ids"]
        == row["chosen_input_ids"][row["chosen_attention_mask"] == 1].tolist()
    )
    trainer = trl.DPOTrainer(
        tiny_model(),
        tiny_model(),
        trl.DPOConfig(**TRAINING),
        train_dataset=data,
        processing_class=tokenizer,
    )
    assert all(
        trainer.train_dataset[0][f"{name}_ids"] == data[0][f"{name}_ids"]
        for name in ("prompt", "chosen", "rejected")
    )


@pytest.mark.medium
def test_hdf5(corpus, bpe):
    export(corpus, "hdf5", seq_len=32, shard_tokens=20_000)
    data = read_hdf5()["data"]
    stream = [id for ids in framed(corpus) for id in ids]
    assert [id for window in windows(data, PAD) for id in window] == stream[
        : len(stream) - (len(stream) % 33 == 1)
    ]
    assert (data.shape[1:], params()["post-process"]["n_examples"]) == ((3, 32), len(data))
    export(prepare(MASKED, bpe), "hdf5", seq_len=16)
    assert decoded(read_hdf5()["data"])[:2] == ["<s>000:«7</s>»", "<s>001:«77</s>»"]
    export("corpus", "hdf5", seq_len=20, packing="best-fit")
    data = read_hdf5()["data"]
    assert Counter("".join(decoded(data)).split("<s>")[1:]) == Counter(
        f"{record['prompt']}«{record['completion']}</s>»" for record in MASKED
    )
    assert ((data[:, 4] == 0) == np.isin(data[:, 0], (BOS, PAD))).all()
    assert len(data) < len(MASKED) / 2 + 1
    export(corpus, "hdf5", seq_len=32, objective="mlm", packing="none")
    rows = corpus.rows(32, "mlm", "none")
    assert read_hdf5()["labels"][:, 0].tolist() == [row["labels"].tolist() for row in rows]
    assert read_hdf5()["data"][:, 0].tolist() == [row["input_ids"].tolist() for row in rows]


def test_pairs_and_images_in_hdf5_and_parquet(bpe):
    export(prepare([{"prompt": "0:", "chosen": "1", "rejected": "23"}], bpe), "hdf5", seq_len=8)
    assert read_hdf5()["data"][0, [1, 4]].tolist() == [
        [0, 0, 1, 1, 0, 0, 0, 0],
        [0, 0, 1, 1, 1, 0, 0, 0],
    ]
    Path("a.png").touch()
    records = [{"image": None, "caption": "1"}, {"image": "a.png", "caption": "0"}]
    corpus = prepare(records, bpe, image_key="image", image_positions=2)
    export(corpus, "hdf5", seq_len=8)
    assert (read_hdf5()["img_path"].tolist(), read_hdf5()["img_data_loc"].tolist()) == (
        [["None"], ["a.png"]],
        [[[8, 8]], [[1, 2]]],
    )
    export(corpus, "parquet", seq_len=8)
    assert loaded()["train"]["image_paths"][:] == [[], ["a.png"]]


@pytest.mark.parametrize("format", ["megatron", "nanogpt", "llmc", "sagemaker"])
def test_a_loss_mask_is_refused_where_it_cannot_be_held(bpe, format):
    prepare(MASKED, bpe)
    assert "has a loss mask" in refused_command(
        "export", "corpus", "--format", format, "--out", "output"
    )
    assert not Path("output").exists()


@pytest.mark.medium
@pytest.mark.parametrize("format", FORMATS)
def test_any_number_of_workers_writes_the_same(corpus, format):
    options = {"shuffle": True, "shard_tokens": 20_000, "validation_fraction": 0.1}
    export(corpus, format, "one", workers=1, **options)
    export(corpus, format, "four", workers=4, **options)
    assert files_of("one") == files_of("four")
    assert export(corpus, format, "four", **options)["files_written"] == 0


@pytest.mark.medium
def test_an_earlier_export_is_replaced_and_nothing_else_is_touched(corpus):
    export(corpus, "hdf5", shard_tokens=20_000, validation_fraction=0.1)
    Path("output/notes.txt").write_text("mine")
    export(corpus, "parquet")
    export(corpus, "parquet", "fresh")
    assert files_of("output") == files_of("fresh") | {"notes.txt": b"mine"}
    Path("output/other.parquet").touch()
    assert "a trainer would read it too" in refusal(export, corpus, "parquet")
    assert "holds other files" in refusal(export, corpus, "parquet", ".")
    assert "--packing does not apply" in refusal(export, corpus, "megatron", packing="none")


KILLED = """
import os, signal, sys, corpusmill
from corpusmill._base import journal
from corpusmill._export import streams
streams._BLOCK_TOKENS, add, steps = 9000, journal.Journal.append, iter(range(int(sys.argv[2])))
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
journal.Journal.append = lambda *a: die() if next(steps, None) is None else add(*a)
corpusmill.export(sys.argv[3], sys.argv[1], "output", shuffle=True, shard_tokens=9000)
"""


@pytest.mark.kills
@pytest.mark.parametrize("format", FORMATS)
def test_kills(corpus, format, monkeypatch):
    options = {"shuffle": True, "shard_tokens": 9000}
    export(corpus, format, "unbroken", **options)
    for steps in (0, 3, 3):
        assert (
            subprocess.run(
                [sys.executable, "-c", KILLED, format, str(steps), corpus.path]
            ).returncode
            == -9
        )
    with open("output/.corpusmill-export.jsonl", "a") as journal:
        journal.write('{"name": "tr')
    firsts, real = [], streams.DocumentStream.blocks
    monkeypatch.setattr(
        streams.DocumentStream,
        "blocks",
        lambda s, dtype, first: firsts.append(first) or real(s, dtype, first),
    )
    result = export(corpus, format, **options)
    assert files_of("output") == files_of("unbroken")
    assert max(firsts) > 1 if firsts else result["files_written"] <= len(result["files"]) - 6


def test_a_format_is_one_entry_in_a_table(corpus, monkeypatch):
    def count_outputs(request):
        plan = streams.nanogpt_outputs(request).plan
        content = f"{len(plan)} in shards of {request.shard_tokens}".encode()
        return SplitOutputs([SummaryFile(f"{request.folder}n.txt", lambda _: content)], plan)

    assert {*command.FORMATS, "hf", "gguf"} == set(get_args(ExportFormat))
    monkeypatch.setitem(
        command.FORMATS, "megatron", command.OutputFormat(count_outputs, "document", 7)
    )
    assert export(corpus, "megatron")["files"] == ["n.txt"]
    assert Path("output/n.txt").read_text() == f"{len(corpus)} in shards of 7"


@pytest.mark.medium
def test_a_second_export_into_a_folder_in_use_is_refused(corpus, monkeypatch):
    real, said = ExportFolder.__init__, []

    def begin_and_meet_another(*args):
        real(*args)
        other = ("export", corpus.path, "--format", "megatron", "--shuffle", "--seed", 2)
        said.append(cli(*other, "--out", "output", status=2).stderr)

    export(corpus, "megatron", "alone", shuffle=True, workers=1)
    monkeypatch.setattr(ExportFolder, "__init__", begin_and_meet_another)
    export(corpus, "megatron", shuffle=True, workers=1)
    assert "The folder output is in use by process" in said[0]
    journal = [".corpusmill-export.jsonl"]
    assert files_in("output", but=journal) == files_in("alone", but=journal)


def test_a_damaged_plan_is_made_again(corpus_path, capsys):
    shutil.copytree(corpus_path, "corpus", ignore=shutil.ignore_patterns("plans"))
    export("corpus", "parquet", "first", seq_len=16, workers=1)
    plan = max(Path("corpus/plans").iterdir(), key=lambda path: path.stat().st_size)
    whole = plan.read_bytes()
    flip_a_byte(plan, len(whole) // 2)
    export("corpus", "parquet", "second", seq_len=16, workers=1)
    assert plan.read_bytes() == whole
    flip_a_byte(plan, len(whole) // 2)
    assert not verify(CorpusFolder(Path("corpus").absolute()), Console())["problems"]
    assert "was damaged" in capsys.readouterr().err
    assert not plan.exists()


@pytest.mark.parametrize(
    ("format", "size", "warning"), [("nanogpt", 51_000, "50,304"), ("llmc", 66_000, "C loader")]
)
def test_an_export_that_its_usual_reader_cannot_take_says_so(format, size, warning, capsys):
    words = {"</s>": 0, "[UNK]": 1} | {f"w{id}": id for id in range(2, size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    tokenizer.add_special_tokens(["</s>"])
    corpusmill.export(prepare([{"text": "w9"}], tokenizer), format, "output", workers=1)
    assert warning in capsys.readouterr().err
