import os
import shutil
from pathlib import Path

import nbformat
import pytest
import transformers
from huggingface_hub import ModelCard
from nbclient import NotebookClient
from stand_in_hub import stand_in_hub
from support import ROOT, cli, prose, write_jsonl
from training import metrics, train, weights

import corpusmill

pytestmark = pytest.mark.medium


@pytest.fixture(scope="module")
def hub_server(tmp_path_factory):
    with stand_in_hub(tmp_path_factory.mktemp("hub") / "hf") as hub:
        yield hub


@pytest.fixture
def hub(hub_server):
    hub_server.reset()
    return hub_server


def download(hub, repository="me/model"):
    Path("downloaded").mkdir()
    for name, content in hub.repositories[repository].items():
        Path("downloaded", name).write_bytes(content)
    return "downloaded"


def test_publish_uploads_a_model_that_loads_and_a_true_card(corpus_path, hub, tmp_path):
    result = train(corpus_path, "bert", steps=3)
    wrong = os.environ | hub.env | {"HF_TOKEN": "hf_wrong"}
    assert "hf auth login" in cli("publish", "run", "me/model", env=wrong, status=2).stderr
    hub.public.add("me/open")
    refused = cli("publish", "run", "open", "--private", env=os.environ | hub.env, status=2)
    assert "exists and is public" in refused.stderr
    assert not any(hub.repositories.values())
    cli("publish", "run", "model", "--private", "--language", "tr", env=os.environ | hub.env)
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert hub.files["model.safetensors"] == weights()
    assert transformers.pipeline("fill-mask", download(hub), device="cpu")("a <mask>")
    card = ModelCard(hub.files["README.md"].decode())
    assert (card.data.pipeline_tag, card.data.language) == ("fill-mask", "tr")
    for fact in (f"{result['parameters']:,}", f"{metrics()[-1]['val_loss']:.4f}", '"me/model"'):
        assert fact in card.text
    assert not any(str(tmp_path.parent).encode() in content for content in hub.files.values())


def test_a_run_without_checkpoints_is_published_as_finished(little, hub):
    train(little, steps=2)
    cli("cache", "prune", "run")
    assert not Path("run/checkpoints").exists()
    publish(hub, "run", "me/model")
    assert hub.files["model.safetensors"] == weights()
    assert b"unfinished" not in hub.files["README.md"]
    assert "options.yaml" not in hub.files


def publish(hub, *arguments, status=0):
    return cli("publish", *arguments, env=os.environ | hub.env, status=status).stderr


def test_publish_refuses_the_repository_of_another_model(run_of, hub):
    hub.files |= {"README.md": b"# Mine", "model.gguf": b"GGUF"}
    before = dict(hub.files)
    assert "hf repos delete me/model" in publish(hub, run_of("gpt2"), "me/model", status=2)
    assert hub.files == before

    hub.files.clear()
    hub.files |= {
        "README.md": b"---\nlicense: mit\n---\n",
        ".gitattributes": b"",
        "LICENSE": b"MIT",
    }
    publish(hub, run_of("gpt2"), "me/model")
    assert ModelCard(hub.files["README.md"].decode()).data.license == "mit"
    before = dict(hub.files)
    assert "holds another model" in publish(hub, run_of("llama"), "me/model", status=2)
    assert hub.files == before


@pytest.mark.parametrize(
    ("has_marker", "words"), [(True, b""), (False, b""), (True, b"Ada.\n"), (False, b"Ada.\n")]
)
def test_publishing_again_removes_our_stale_files_and_keeps_the_users(
    little, hub, has_marker, words
):
    train(little, steps=2)
    publish(hub, "run", "me/model", "--license", "mit")
    # So it would be if the weights had been written in shards.
    shard = "model-00001-of-00001.safetensors"
    hub.files[shard] = hub.files.pop("model.safetensors")
    marker = hub.files.pop(".corpusmill-model.json")
    if has_marker:
        hub.files[".corpusmill-model.json"] = marker.replace(b"model.safetensors", shard.encode())
    mine = {"generation_config.json": b'{"top_k": 3}', "q4.gguf": b"GGUF", "onnx/a.json": b"{}"}
    hub.files |= mine | {"README.md": hub.files["README.md"] + words}

    train(little, steps=4)
    for commits in (2, 3):
        assert "Kept generation_config.json" in publish(hub, "run", "me/model")
        assert (hub.commits, shard in hub.files) == (commits, False)
        assert (mine | {"model.safetensors": weights()}).items() <= hub.files.items()
        card = ModelCard(hub.files["README.md"].decode())
        assert card.data.license == "mit"
        # A card that was edited on the Hub is left alone.
        expected = ("| Steps | 2 of 2 |", "Ada.") if words else ("| Steps | 4 of 4 |",)
        for text in ("| Steps |", *expected):
            assert card.text.count(text) == 1

    hub.files["model.safetensors"] = b"my own"
    assert "did not upload" in publish(hub, "run", "me/model", status=2)


def test_an_edited_card_loads_the_repository_and_undoes_nothing_that_was_set_there(little, hub):
    def published(*flags):
        publish(hub, "run", "me/model", *flags)
        return ModelCard(hub.files["README.md"].decode())

    def edit(old, new):
        path = Path("run/model/README.md")
        path.write_text(path.read_text().replace(old, new))

    train(little, steps=1)
    edit("tags:", "license: mit\ntags:")
    card = published()
    assert ('"me/model"' in card.text, "run/model" in card.text) == (True, False)
    on_hub = hub.files["README.md"].replace(b"license: mit", b"license: cc-by-nc-4.0")
    hub.files["README.md"] = on_hub.replace(b"- corpusmill", b"- corpusmill\n- turkish")
    data = published().data
    assert (data.license, data.tags) == ("cc-by-nc-4.0", ["corpusmill", "turkish"])
    edit("license: mit", "license: apache-2.0")
    assert published().data.license == "apache-2.0"


def test_the_card_names_the_base_model_its_licence_and_the_languages(little, run_of, hub, tmp_path):
    cached = hub.home / "hub" / "models--them--base"
    shutil.copytree(run_of("gpt2") / "model", cached / "snapshots" / ("0" * 40))
    (cached / "snapshots" / ("0" * 40) / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    flags = "--init them/base --steps 1 --batch-size 2 --validation-fraction 0 --out first"
    offline = os.environ | hub.env | {"HF_HUB_OFFLINE": "1"}
    cli("train", little, *flags.split(), env=offline, fresh=True)
    data = ModelCard.load("first/model/README.md").data
    assert (data.base_model, data.license) == ("them/base", "apache-2.0")
    assert data.get("base_model_relation") == "finetune"
    corpusmill.train(little, out="run", init="first", steps=1, batch_size=2, quiet=True)

    hub.metadata["them/base"] = {"license": "apache-2.0"}
    publish(hub, "run", "me/model", "--language", "tr, en")
    data = ModelCard(hub.files["README.md"].decode()).data
    assert (data.base_model, data.license, data.language) == (
        "them/base",
        "apache-2.0",
        ["tr", "en"],
    )
    assert not any(str(tmp_path.parent).encode() in content for content in hub.files.values())

    hub.repositories["me/other"]["README.md"] = b"---\nlicense: mit\n---\n"
    publish(hub, "run", "me/other")
    assert ModelCard(hub.repositories["me/other"]["README.md"].decode()).data.license == "mit"


@pytest.mark.guides
def test_the_colab_notebook_goes_from_text_to_the_hub(hub, tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "examples" / "colab.ipynb", as_version=4)
    write_jsonl("text/a.jsonl", prose()[:200])
    write_jsonl("test.jsonl", prose()[:2])
    write_jsonl("pairs.jsonl", [{"good": "It is a class.", "bad": "It a is class."}])
    rows = [{"text": text[:40], "label": n % 2} for n, text in enumerate(prose()[:20])]
    write_jsonl("labelled.jsonl", rows)
    [settings] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    settings.source += (
        "\nTEXT, RUN, SIZE, BUDGET, REPO = 'text', 'my run', 'tiny', None, 'me/model'"
        "\nOPTIONS = dict(steps=2, batch_size=2, vocab_size=500)"
        "\nTEST_TEXT, TEST_PAIRS, LABELLED = 'test.jsonl', 'pairs.jsonl', 'labelled.jsonl'"
        "\nLANGUAGE, START = 'en', None"
    )
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert len(metrics("my run")) == 2
    card = Path("my run/model/README.md").read_text()
    for fact in ("--near-duplicates", "--language en", "bits per byte", "pairs.jsonl"):
        assert fact in card
    classify = transformers.pipeline("text-classification", download(hub, "me/model-classifier"))
    assert classify.model.config.architectures == ["BertForSequenceClassification"]
    assert classify("It is a class.")[0]["label"] in ("0", "1")
