"""Rows as a data set for PyTorch's DataLoader and Hugging Face's Trainer."""

import pytest
import torch
import transformers
from ranks import configuration
from support import refusal
from training import FAMILIES

import corpusmill
from corpusmill._model.building import fresh_model
from corpusmill._model.configs import load_config

CONFIG = {"vocab_size": 600, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def model_for(objective, **extra):
    torch.manual_seed(0)
    if objective == "mlm":
        config = transformers.BertConfig(**CONFIG, intermediate_size=64)
        return transformers.AutoModelForMaskedLM.from_config(config, **extra)
    return transformers.AutoModelForCausalLM.from_config(transformers.GPT2Config(**CONFIG), **extra)


@pytest.mark.medium
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader_with_workers_gives_the_same_rows(corpus_path, method):
    rows = corpusmill.open(corpus_path).rows(64, "mlm").shuffled(40)
    expected = torch.stack([torch.from_numpy(row["input_ids"]) for row in rows])
    loader = torch.utils.data.DataLoader(rows, 8, num_workers=2, multiprocessing_context=method)
    assert torch.equal(torch.cat([batch["input_ids"] for batch in loader]), expected)


@pytest.mark.medium
@pytest.mark.parametrize("objective", ["causal", "mlm"])
def test_trainer_learns_from_them(corpus_path, objective):
    rows = corpusmill.open(corpus_path).rows(64, objective, "best-fit")
    arguments = transformers.TrainingArguments(
        "out", max_steps=30, learning_rate=5e-3, save_strategy="no", report_to=[], use_cpu=True
    )
    trainer = transformers.Trainer(model_for(objective), arguments, rows.collate, rows)
    before = trainer.evaluate(rows.shuffled(16))["eval_loss"]
    trainer.train()
    assert trainer.evaluate(rows.shuffled(16))["eval_loss"] < before - 0.3


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("objective", ["causal", "mlm"])
def test_collate_keeps_packed_documents_apart(corpus_path, objective, attention):
    rows = corpusmill.open(corpus_path).rows(512, objective)
    model = model_for(objective, attn_implementation=attention).eval()
    batch = rows.collate([rows[len(rows) - 1], rows[0]])
    first, second = torch.nonzero(batch["position_ids"][1] == 0)[1:3, 0].tolist()
    alone = model(input_ids=batch["input_ids"][1:, first:second]).logits
    torch.testing.assert_close(model(**batch).logits[1:, first:second], alone)


def model_of(family):
    path = configuration(family, vocab_size=600, pad_token_id=1, max_position_embeddings=300)
    config = load_config(path, "--model")
    config.initializer_range = 0.2
    return fresh_model(config, 0).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_collate_suits_the_model_that_it_is_given(corpus_path, family, dtype):
    model = model_of(family).to(dtype)
    objective = "causal" if family in ("gpt2", "llama") else "mlm"
    packing, gap = "none" if family == "bigbird" else "best-fit", 4 * (family == "longformer")
    rows = corpusmill.open(corpus_path).rows(256, objective, packing, gap=gap)

    def pieces(row):
        return ((row["position_ids"] == 0) & (row["attention_mask"] == 1)).nonzero()[0]

    row = next(row for row in rows if len(pieces(row)) == 1 + (packing != "none"))
    start = pieces(row)[-1]
    stop = start + row["attention_mask"][start:].sum()
    batch = rows.collate([row], model)
    masks = batch.get("attention_mask", {})
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        assert mask.dtype == (dtype if mask.dim() == 4 else torch.int64)
    output = model(**batch)
    assert output.loss.isfinite()
    alone = {"input_ids": batch["input_ids"][:, start:stop]}
    if family == "bigbird":  # Its last block is global, so the padding has to stay.
        alone = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
    expected = model(**alone).logits[:, : stop - start]
    atol = 1e-4 if dtype == torch.float32 else 0.15
    torch.testing.assert_close(output.logits[:, start:stop], expected, atol=atol, rtol=0)


def test_collate_refuses_rows_that_the_model_would_mix_up(corpus_path):
    def refused(model, objective="mlm", **options):
        rows = corpusmill.open(corpus_path).rows(256, objective, **options)
        return refusal(rows.collate, [rows[0], rows[1]], model)

    assert "Make rows with gap=4" in refused(model_of("longformer"), gap=3)
    assert 'packing="none"' in refused(model_of("bigbird").config)
    assert 'objective="mlm"' in refused(model_of("bert"), "causal")
    assert "not 'bert'" in refused("bert")
