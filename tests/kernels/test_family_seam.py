"""A family with attention of its own needs only that attention, a class and a row in the table."""

import ast
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from kernel_choices import with_kernels
from kernel_models import assert_equal, batch_for, ours, small_model, stock
from ranks import exact
from training import metrics

import corpusmill
from corpusmill._model import families
from corpusmill._model.kernels.attention import BLOCKWISE, FLASH, Pattern

WINDOW = 8


def windowed_attention(module, hidden, attention_mask, **_):
    """Stand in for `GPTNeoSelfAttention.forward`, which does not scale its scores."""
    attend, pieces = attention_mask
    query, key, value = (
        projection(hidden).view(-1, module.num_heads, module.head_dim)
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    pattern = Pattern(is_causal=True, reach=module.config.window_size - 1, scale=1, dropout=0)
    return module.out_proj(attend(query, key, value, pieces, pattern).reshape(hidden.shape)), None


class LocalNeo(families.Decoder):
    """GPT-Neo with a window in every layer. Its class takes no attention from outside."""

    name, model_type = "neo", "gpt_neo"
    has_tensor_parallel = False

    def config_for(self, size):
        windows = {"attention_types": [[["local"], size.layers]], "window_size": WINDOW}
        return super().config_for(size) | windows

    def attention_kernels(self, config):
        return (BLOCKWISE,)

    def own_attention(self, model):
        return [(layer.attn.attention, windowed_attention) for layer in model.transformer.h]

    def hidden_states(self, model, inputs, attend, pieces):
        body = model.transformer
        hidden = body.wte(inputs["input_ids"]) + body.wpe(inputs["position_ids"])
        for layer in body.h:
            hidden = layer(hidden, attention_mask=(attend, pieces))[0]
        return body.ln_f(hidden)


@pytest.fixture(autouse=True)
def _with_the_family(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, LocalNeo.name, LocalNeo())


def test_its_attention_gives_the_stock_loss_and_gradients():
    model = small_model("gpt_neo", attention_types=[[["local"], 2]], window_size=WINDOW)
    batch = batch_for(model, 3, 101)
    assert_equal(ours(model, batch, BLOCKWISE), stock(model, batch))


def test_it_trains_on_packed_rows_with_its_attention_and_is_saved_as_a_stock_model(corpus_path):
    run = partial(exact, corpus_path, "neo", size="2x32", steps=6, warmup_steps=1)
    assert with_kernels([BLOCKWISE], partial(run, "fast"))["kernels"] == [BLOCKWISE]
    assert run("plain", kernels="reference")["kernels"] == []
    fast, plain = ([line["loss"] for line in metrics(name)] for name in ("fast", "plain"))
    assert fast == pytest.approx(plain, rel=1e-4)
    assert fast[-1] < fast[0]
    assert metrics("fast")[0]["tokens"] == 5 * 32  # The rows have no padding.
    saved = transformers.AutoModelForCausalLM.from_pretrained("fast/model")
    assert type(saved) is transformers.GPTNeoForCausalLM
    assert torch.isfinite(saved(torch.tensor([[5, 6, 7]])).logits).all()


@pytest.mark.medium
def test_the_kernels_that_it_names_are_tried_and_no_others(monkeypatch):
    monkeypatch.setattr("corpusmill._device.devices.matrix_rate", lambda *args, **kwargs: 1e12)
    monkeypatch.setattr("corpusmill._train.doctor._TIMED_SECONDS", 0.01)
    report = corpusmill.doctor(model="neo", size="2x32", precision="fp32", quiet=True)
    checks = {check["name"]: check for check in report["checks"]}
    assert checks[BLOCKWISE]["outcome"] in ("quicker", "no quicker")
    assert checks[FLASH]["reason"] == "it does not suit this model's attention"


def test_no_other_file_imports_the_class_of_a_family():
    classes = {
        name
        for name, value in vars(families).items()
        if isinstance(value, type) and issubclass(value, families.Family)
    } - {"Family"}
    assert {"Longformer", "BigBird"} <= classes
    for path in Path(corpusmill.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module == families.__name__:
                assert not classes & {alias.name for alias in node.names}, path
