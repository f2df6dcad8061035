"""A model for which there is no room in fp32. The models are small, and so is the memory."""

import shutil
from pathlib import Path
from unittest import mock

import peft
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import prose, refusal, sentences, write_jsonl
from training import checkpoints

import corpusmill
from corpusmill._base import machine
from corpusmill._base.console import SilentConsole
from corpusmill._device import devices
from corpusmill._run import adapting, saved_model
from corpusmill._run.pretrained import open_pretrained
from corpusmill._run.serving import load_for_use

CPU, IDS = torch.device("cpu"), torch.arange(5, 45)[None]
GPT = transformers.AutoModelForCausalLM


def fp32_bytes(run):
    return Path(run, "model/model.safetensors").stat().st_size


@pytest.fixture
def leave_room(monkeypatch):
    """Leave so many bytes free. The device's half precision is that of a T4, or of an H100."""
    real = psutil.virtual_memory

    def leave(size, half="bf16"):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: real()._replace(available=int(size)))
        monkeypatch.setattr(devices, "half_precision", lambda device: half)

    return leave


@pytest.fixture
def types_used():
    """Gather the types of the matrices that compute."""
    found = set()

    def note(module, inputs):
        if isinstance(module, torch.nn.Linear):
            found.add(module.weight.dtype)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield found


def figures_of(command, run):
    """Run a command, and return those of its results that precision changes only a little."""
    text = write_jsonl("text.jsonl", prose()[:3])
    match command:
        case "sample":
            return [len(corpusmill.sample(run, "The", tokens=3, temperature=0)["text"])]
        case "chat":
            return [len(corpusmill.chat(run, ["The"], tokens=3, temperature=0)["messages"])]
        case "masks":
            return [x["probability"] for x in corpusmill.sample(run, "The [MASK]")["masks"][0]]
        case "labels":
            return [x["probability"] for x in corpusmill.sample(run, "The class")["labels"]]
        case "search":
            return [x["score"] for x in corpusmill.search(run, text, "The class")["results"]]
    pairs = write_jsonl("pairs.jsonl", [{"good": "The class is", "bad": "The class are"}])
    corpusmill.eval(run, pairs=pairs)
    return [corpusmill.eval(run, text=text, sample=50)["models"][0]["text"][0]["bits_per_byte"]]


@pytest.mark.parametrize(("half", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize(
    ("command", "family"),
    [
        *((command, "llama") for command in ("sample", "chat", "eval")),
        *((command, "bert") for command in ("masks", "eval", "search", "labels")),
    ],
)
def test_each_command_falls_back_on_half_precision(
    run_of, command, family, half, dtype, leave_room, types_used, capsys
):
    run = run_of(family) / "model"
    if command == "labels":
        torch.manual_seed(0)
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(run)
        classifier.save_pretrained(run := shutil.copytree(run, "classifier"))
    types_used.clear()
    exact = figures_of(command, run)
    assert types_used == {torch.float32}
    assert "is loaded in" not in capsys.readouterr().err

    types_used.clear()
    leave_room(0.6 * fp32_bytes(run_of(family)), half)
    assert figures_of(command, run) == pytest.approx(exact, rel=0.03)
    assert types_used == {dtype}
    assert f"is loaded in {half}" in capsys.readouterr().err


def test_rotary_frequencies_keep_their_digits(run_of, leave_room):
    source = open_pretrained(str(run_of("llama")))
    exact = load_for_use(source, CPU, SilentConsole()).model.model.rotary_emb.inv_freq
    leave_room(0)
    half = load_for_use(source, CPU, SilentConsole()).model
    assert half.dtype == torch.bfloat16
    assert torch.equal(half.model.rotary_emb.inv_freq, exact)


def test_what_does_not_fit_is_refused_before_it_is_loaded(run_of, monkeypatch):
    run = run_of("llama")
    source = open_pretrained(str(run))
    monkeypatch.setattr("corpusmill._run.pretrained.load_weights", None)
    monkeypatch.setattr(machine, "memory", lambda: int(0.6 * fp32_bytes(run)))
    said = refusal(load_for_use, source, CPU, SilentConsole(), precision="fp32")
    assert "in fp32, and cpu has room for" in said
    monkeypatch.setattr(machine, "memory", lambda: int(0.4 * fp32_bytes(run)))
    assert "even in half precision" in refusal(corpusmill.sample, run, "The")


def test_running_out_of_memory_is_explained(run_of):
    error = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")
    text, run = write_jsonl("text.jsonl", prose()[:3]), run_of("llama")
    with mock.patch.object(torch.nn.Embedding, "forward", side_effect=error):
        assert "ran out of memory" in refusal(corpusmill.sample, run, "The")
        assert "ran out of memory" in refusal(corpusmill.chat, run, ["The"])
        assert "ran out of memory" in refusal(corpusmill.eval, run, text=text)
        assert "ran out of memory" in refusal(corpusmill.search, run, text, "The")


@pytest.mark.parametrize("is_everywhere", [True, False])
def test_an_overflow_of_fp16_gives_bf16_or_an_error_and_never_nonsense(
    run_of, is_everywhere, leave_room, capsys
):
    """The last layer makes a state too large, for every token or for all but the first few."""
    folder = shutil.copytree(run_of("gpt2") / "model", "model")
    weights = load_file(f"{folder}/model.safetensors")
    weights["transformer.h.1.mlp.c_proj.bias"][0] = 4e4
    weights["transformer.wpe.weight"][0 if is_everywhere else 8 :, 0] = 4e4
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    leave_room(0, "fp16")
    write = lambda: corpusmill.sample(folder, sentences(1)[0], tokens=12, temperature=0)  # noqa: E731
    if is_everywhere:
        write()
        assert "is loaded in bf16" in capsys.readouterr().err
    else:
        assert "overflows in fp16" in refusal(write)


def adapt(corpus, init, **options):
    usual = {"lora": 4, "steps": 4, "batch_size": 4, "validation_fraction": 0, "precision": "bf16"}
    return corpusmill.train(corpus, out="run", init=init / "model", quiet=True, **usual | options)


def with_adapter(init):
    return peft.PeftModel.from_pretrained(GPT.from_pretrained(init / "model"), "run/adapter")


def test_the_adapter_outlives_a_merge_that_takes_all_the_memory(short_corpus, run_of):
    init = run_of("llama")
    with (
        mock.patch.object(adapting, "ready_to_merge", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        adapt(short_corpus, init)
    assert not Path("run/model").exists()
    unmerged = with_adapter(init)(IDS).logits
    adapt(short_corpus, init)
    merged = GPT.from_pretrained("run/model")
    assert merged.dtype == torch.float32
    assert (merged(IDS).logits - unmerged).abs().max() < 1e-4


def test_without_room_for_a_second_model_the_trained_one_is_merged_and_saved_in_parts(
    short_corpus, run_of, leave_room, monkeypatch
):
    init = run_of("llama")
    monkeypatch.setattr(saved_model, "FILE_SIZE", fp32_bytes(init) // 5)
    monkeypatch.setattr(saved_model, "load_to_adapt", None)
    adapt(short_corpus, init, callback=lambda line: leave_room(0))
    merged = GPT.from_pretrained("run/model")
    assert merged.dtype == torch.float16
    assert len(list(Path("run/model").glob("*.safetensors"))) >= 3
    logits, before = merged.float()(IDS).logits, GPT.from_pretrained(init / "model")(IDS).logits
    error = (logits - with_adapter(init)(IDS).logits).abs().max()
    assert error < 0.1 * (logits - before).abs().max()


def test_an_unfinished_run_is_merged_on_the_device_that_uses_it(short_corpus, run_of, leave_room):
    adapt(short_corpus, run_of("llama"), callback=lambda line: line["step"] < 3)
    source = open_pretrained(str(checkpoints()[-1]))
    exact = source.load(SilentConsole()).model(IDS).logits
    leave_room(0, "fp16")
    half = load_for_use(source, CPU, SilentConsole()).model
    assert half.dtype == torch.float16
    assert (half(IDS).logits - exact).abs().max() < 0.02
    assert "Merging the adapters takes" in refusal(corpusmill.export, "run", "hf", "folder")


@pytest.mark.stand_in_gpu
def test_the_t4_that_trained_the_adapters_merges_them_and_uses_the_model(
    short_corpus, run_of, t4, leave_room, capsys
):
    """Neither it nor the host has room for fp32. The wide layers outweigh the activations."""
    config = transformers.AutoConfig.from_pretrained(
        run_of("llama") / "model", intermediate_size=4096
    )
    init = Path("init")
    GPT.from_config(config).save_pretrained(init / "model")
    transformers.AutoTokenizer.from_pretrained(run_of("llama") / "model").save_pretrained(
        "init/model"
    )
    adapt(short_corpus, init, precision="fp16", callback=lambda line: leave_room(0, "fp16"))
    assert GPT.from_pretrained("run/model").dtype == torch.float16

    expected = corpusmill.sample("run", "The", tokens=3, temperature=0, device="cuda")
    assert "is loaded in" not in capsys.readouterr().err
    t4.limit_memory(int(0.9 * fp32_bytes(init)))
    for model in ("run", checkpoints()[-1]):
        assert corpusmill.sample(model, "The", tokens=3, temperature=0) == expected
        assert "is loaded in fp16, since cuda has no room" in capsys.readouterr().err
    t4.limit_memory(int(0.4 * fp32_bytes(init)))
    assert "even in half precision" in refusal(corpusmill.sample, "run", "The")
