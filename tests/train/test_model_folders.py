"""What a user adds to a model's folder, or edits there, outlives whatever writes it again."""

import json
import os
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from forks import in_a_process
from kills import until_change
from safetensors.torch import load_file, save_file
from support import files_in, prepare, sentences, write_jsonl
from training import train, weights

import corpusmill

EXACT = {"precision": "fp32", "kernels": "reference"}
LORA = {"lora": 2, "batch_size": 4, "quiet": True, "validation_fraction": 0} | EXACT
ADDED = {"LICENSE": b"Mine.", "model.gguf": b"GGUF", "onnx/model.onnx": b"onnx"}


def add_files(folder):
    for name, content in ADDED.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_bytes(content)


def edit(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))
    return Path(path).read_bytes()


def halve(path):
    save_file({name: t / 2 for name, t in load_file(path).items()}, "half", {"format": "pt"})
    return Path("half").replace(path).read_bytes()


def adapt(corpus, init, out="run", **options):
    return corpusmill.train(corpus, out=out, init=init, **LORA | options)


def test_added_and_edited_files_outlive_a_rerun_and_more_training(little, capsys):
    train(little, steps=2, **EXACT)
    add_files("run/model")
    mine = ADDED | {
        "generation_config.json": edit("run/model/generation_config.json", max_new_tokens=7),
        "tokenizer_config.json": edit("run/model/tokenizer_config.json", padding_side="left"),
        "loss.svg": Path("run/model/loss.svg").read_bytes().replace(b"white", b"ivory"),
    }
    Path("run/model/loss.svg").write_bytes(mine["loss.svg"])
    before = files_in("run/model")
    train(little, steps=2, **EXACT)
    assert files_in("run/model") == before
    assert "from before" not in capsys.readouterr().err

    train(little, steps=4, **EXACT)
    assert "still model.gguf, onnx from before" in capsys.readouterr().err
    assert mine.items() <= files_in("run/model").items()
    assert weights() != before["model.safetensors"]
    corpusmill.export("run", "hf", "copy", quiet=True)
    for name in ("generation_config.json", "tokenizer_config.json"):
        assert Path("copy", name).read_bytes() == mine[name]


def test_other_weights_are_set_aside_since_they_may_be_the_users_or_spoilt(little):
    train(little, steps=2, **EXACT)
    ours, mine = weights(), halve("run/model/model.safetensors")
    config = edit("run/model/config.json", note="mine")
    corpusmill.export("run", "hf", "copy", quiet=True)
    assert Path("copy/model.safetensors").read_bytes() == mine
    train(little, steps=2, **EXACT)
    assert weights() == ours
    assert files_in("run/model/before-step-2") == {"model.safetensors": mine}
    halve("run/model/model.safetensors")
    train(little, steps=4, **EXACT)
    assert files_in("run/model/before-step-4") == {"model.safetensors": mine}
    assert Path("run/model/config.json").read_bytes() == config

    model = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    model.resize_token_embeddings(700, mean_resizing=False)
    model.save_pretrained("run/model")
    train(little, steps=6, **EXACT)
    for folder, size in (("run/model/before-step-6", 700), ("run/model", 600)):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert len(loaded.lm_head.weight) == size


def test_a_file_that_does_not_parse_is_restored_and_a_mistyped_edit_is_kept(little):
    train(little, steps=2, **EXACT)
    before = files_in("run/model")
    os.truncate("run/model/tokenizer.json", 500)
    os.truncate("run/model/model.safetensors", len(weights()) - 1)
    Path("run/model/generation_config.json").write_bytes(b'{"top_k": 3,}')
    train(little, steps=2, **EXACT)
    typed = {"before-step-2/generation_config.json": b'{"top_k": 3,}'}
    assert files_in("run/model") == before | typed


def test_a_classifier_keeps_its_renamed_labels(run_of):
    write_jsonl("a.jsonl", [{"text": text, "label": n % 2} for n, text in enumerate(sentences(30))])
    corpusmill.finetune(run_of("bert"), "a.jsonl", "classify", "run", epochs=1, quiet=True)
    names = {"id2label": {"0": "no", "1": "yes"}, "label2id": {"no": 0, "yes": 1}}
    config = edit("run/model/config.json", **names)
    corpusmill.finetune(run_of("bert"), "a.jsonl", "classify", "run", epochs=1, quiet=True)
    assert Path("run/model/config.json").read_bytes() == config
    assert corpusmill.sample("run", "a class", quiet=True)["text"] in ("no", "yes")


def test_an_adapter_is_restored_and_keeps_the_users_files(little, run_of):
    adapt(little, run_of("llama"), steps=2)
    before = files_in("run/adapter")
    shutil.rmtree("run/adapter")
    adapt(little, run_of("llama"), steps=2)
    assert files_in("run/adapter") == before
    spoilt = halve("run/adapter/adapter_model.safetensors")
    adapt(little, run_of("llama"), steps=2)
    assert files_in("run/adapter") == before | {"before-step-2/adapter_model.safetensors": spoilt}
    shutil.rmtree("run/adapter/before-step-2")
    add_files("run/adapter")
    mine = ADDED | {"adapter_config.json": edit("run/adapter/adapter_config.json", revision="v1")}
    os.truncate("run/adapter/adapter_model.safetensors", 2000)
    adapt(little, run_of("llama"), steps=2)
    assert files_in("run/adapter") == before | mine
    adapt(little, run_of("llama"), steps=4)
    after = files_in("run/adapter")
    assert mine.items() <= after.items()
    assert [name for name in after if after[name] != (before | mine)[name]] == [
        "adapter_model.safetensors"
    ]


def test_pefts_auto_class_loads_an_adapter_with_added_tokens(run_of, bpe):
    shutil.copytree(run_of("llama") / "model", "base")
    chats = [{"prompt": text[:20], "completion": "Yes."} for text in sentences(30)]
    adapt(prepare(chats, bpe, chat_template="chatml"), "base", steps=2)
    assert json.loads(Path("run/adapter/adapter_config.json").read_text())["task_type"]
    ids = transformers.AutoTokenizer.from_pretrained("run/adapter")("<|im_start|>a").input_ids
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    found, expected = (model(torch.tensor([ids])).logits for model in (adapted, merged))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_weights_are_as_readable_as_the_files_beside_them(little, run_of):
    adapt(little, run_of("llama"), steps=1)
    corpusmill.export("run", "hf", "copy", quiet=True)
    for folder in ("run/model", "run/adapter", "copy"):
        assert len({path.stat().st_mode for path in Path(folder).iterdir()}) == 1


def test_an_export_keeps_its_edits_but_gives_none_to_another_runs_model(little, run_of, capsys):
    train(little, steps=2, **EXACT)
    corpusmill.export("run", "hf", "copy", quiet=True)
    add_files("copy")
    config = edit("copy/config.json", note="mine")
    train(little, steps=4, **EXACT)
    corpusmill.export("run", "hf", "copy", quiet=True)
    expected = ADDED | {"config.json": config, "model.safetensors": weights()}
    assert expected.items() <= files_in("copy").items()

    corpusmill.export(run_of("bert"), "hf", "copy")
    assert "in place of another run's" in capsys.readouterr().err
    assert transformers.AutoConfig.from_pretrained("copy").model_type == "bert"
    assert (ADDED | {"before-step-3/config.json": config}).items() <= files_in("copy").items()
    assert not Path("copy/generation_config.json").exists()


def test_an_export_whose_marker_has_no_checksums_loses_no_edit(run_of):
    files = corpusmill.export(run_of("gpt2"), "hf", "copy", quiet=True)["files"]
    Path("copy/.corpusmill-model.json").write_text(json.dumps(files))
    config = edit("copy/config.json", note="mine")
    corpusmill.export(run_of("gpt2"), "hf", "copy", quiet=True)
    assert files_in("copy/before-step-3") == {"config.json": config}


@pytest.mark.medium
def test_a_kill_at_any_moment_of_the_replacement_loses_nothing(little, run_of):
    adapt(little, run_of("llama"), steps=2)
    for folder in ("run/model", "run/adapter"):
        add_files(folder)
    edit("run/model/generation_config.json", max_new_tokens=7)
    mine = halve("run/model/model.safetensors")
    shutil.copytree("run", "start")

    def delivered():
        return files_in("run/model", but=["README.md"]), files_in("run/adapter")

    adapt(little, run_of("llama"), steps=4)
    expected = delivered()
    assert (ADDED | {"before-step-4/model.safetensors": mine}).items() <= expected[0].items()
    for moment in range(1, 20):
        shutil.rmtree("run")
        shutil.copytree("start", "run")
        folders, options = ["run/model", "run/adapter"], LORA | {"init": run_of("llama")}
        process = in_a_process(
            until_change, moment, folders, corpusmill.train, little, out="run", steps=4, **options
        )
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        adapt(little, run_of("llama"), steps=4)
        found = delivered()
        assert [{k: v for k, v in f.items() if ".tmp" not in k} for f in found] == list(expected)
    assert 5 < moment < 19
