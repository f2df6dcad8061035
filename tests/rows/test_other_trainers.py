"""Rows as a data set for PyTorch's DataLoader and Hugging Face's Trainer."""

import pytest
import torch
import transformers

import corpusmill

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
