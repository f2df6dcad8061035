import os
from pathlib import Path

import nbformat
import pytest
import transformers
from huggingface_hub import ModelCard
from nbclient import NotebookClient
from stand_in_hub import stand_in_hub
from support import ROOT, cli, prose, write_jsonl
from training import metrics, train, weights

pytestmark = pytest.mark.medium


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path / "hf") as hub:
        yield hub


def download(hub):
    Path("downloaded").mkdir()
    for name, content in hub.files.items():
        Path("downloaded", name).write_bytes(content)
    return "downloaded"


def test_publish_uploads_a_model_that_loads_and_a_true_card(corpus_path, hub, tmp_path):
    result = train(corpus_path, "bert", steps=3)
    wrong = os.environ | hub.env | {"HF_TOKEN": "hf_wrong"}
    assert "hf auth login" in cli("publish", "run", "me/model", env=wrong, status=2).stderr
    hub.public.add("me/open")
    refused = cli("publish", "run", "open", "--private", env=os.environ | hub.env, status=2)
    assert "exists and is public" in refused.stderr
    assert not hub.files
    cli("publish", "run", "model", "--private", "--language", "tr", env=os.environ | hub.env)
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert hub.files["model.safetensors"] == weights()
    assert transformers.pipeline("fill-mask", download(hub), device="cpu")("a <mask>")
    card = ModelCard(hub.files["README.md"].decode())
    assert (card.data.pipeline_tag, card.data.language) == ("fill-mask", "tr")
    for fact in (f"{result['parameters']:,}", f"{metrics()[-1]['val_loss']:.4f}", '"me/model"'):
        assert fact in card.text
    assert not any(str(tmp_path.parent).encode() in content for content in hub.files.values())


@pytest.mark.guides
def test_the_colab_notebook_goes_from_text_to_the_hub(hub, tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "examples" / "colab.ipynb", as_version=4)
    write_jsonl("text/a.jsonl", prose()[:200])
    write_jsonl("test.jsonl", prose()[:2])
    write_jsonl("pairs.jsonl", [{"good": "It is a class.", "bad": "It a is class."}])
    write_jsonl("labelled.jsonl", [{"text": f"Bu {n}. cümle", "label": n % 2} for n in range(20)])
    [settings] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    settings.source += (
        "\nTEXT, RUN, SIZE, BUDGET, REPO = 'text', 'my run', 'tiny', None, 'me/model'"
        "\nOPTIONS = dict(steps=2, batch_size=2, vocab_size=500)"
        "\nTEST_TEXT, TEST_PAIRS, LABELLED = 'test.jsonl', 'pairs.jsonl', 'labelled.jsonl'"
        "\nLANGUAGE = 'en'"
    )
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert len(metrics("my run")) == 2
    card = Path("my run/model/README.md").read_text()
    for fact in ("--near-duplicates", "--language en", "bits per byte", "pairs.jsonl"):
        assert fact in card
    classify = transformers.pipeline("text-classification", download(hub))
    assert classify.model.config.architectures == ["BertForSequenceClassification"]
    assert classify("Bu 3. cümle")[0]["label"] in ("0", "1")
