"""Small models and their gradients, for the tests of the kernels on any device."""

import torch
from ranks import configuration

from corpusmill._model import configs
from corpusmill._model.building import fresh_model
from corpusmill._model.families import family_of
from corpusmill._model.forward import autocast, cross_entropy_sum, to_device, torch_settings
from corpusmill._model.kernels import switching
from corpusmill._train.autotune.trials import trial_rows

# Each has heads that share their keys, and a window that is shorter than the rows.
LLAMA_LIKE = {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 20}


def small_model(family, **changes):
    """Its weights are large enough for attention to tell the keys apart."""
    values = {"vocab_size": 97, "hidden_size": 32, "num_attention_heads": 2, "pad_token_id": 1}
    values |= {"num_hidden_layers": 2, "max_position_embeddings": 1100, "initializer_range": 0.2}
    values |= {"bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2}
    config = configs.load_config(configuration(family, **values | changes), "--model")
    configs.set_dropout(config, 0)
    model = fresh_model(config, 0).train()
    family_of(config).prepare_for_training(model)
    return model


def batch_for(model, rows, length):
    batch = trial_rows(model.config, rows, length, 0.3)
    labels = batch["labels"]
    targets = (labels if family_of(model.config).is_masked else labels.roll(-1, 1)).flatten()
    indices = (targets >= 0).nonzero()[:, 0]
    return batch | {"target_indices": indices, "targets": targets[indices]}


def _with_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return found | {"loss": loss.detach()}


def stock(model, batch):
    """Return the loss and the gradients that `transformers` itself gives."""
    switching.use_kernels(model, ())
    batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
    inputs = family_of(model.config).inputs(batch, model.config)
    return _with_gradients(model, model(**inputs, labels=batch["labels"]).loss)


def ours(model, batch, *kernels, precision="fp32"):
    switching.use_kernels(model, kernels)
    with torch_settings(model, model.device):
        with autocast(model.device, precision):
            loss = cross_entropy_sum(model, to_device(model, batch, model.device), False)
        return _with_gradients(model, loss / len(batch["targets"]))


def distance(found, expected):
    """Return how far the whole gradient is off, as a share of its norm."""
    assert found.keys() == expected.keys()
    names = expected.keys() - {"loss"}
    gaps = torch.stack([(found[name] - expected[name]).norm() for name in names])
    return float(gaps.norm() / torch.stack([expected[name].norm() for name in names]).norm())


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)
