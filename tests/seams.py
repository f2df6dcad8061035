"""Optimizers and an evaluator that exist only in tests. Other ranks must be able to import them."""

from unittest import mock

import torch
from msgspec.structs import replace

from corpusmill._model.forward import target_logits
from corpusmill._train import defaults, evaluators, optimizers


class Momentum:
    def __init__(self, spec):
        self.lr = 0  # Each step sets it.

    def build(self, parameters, strategy):
        return [torch.optim.SGD(parameters.values(), self.lr, momentum=0.9)]

    def state_bytes(self, name, parameter):
        return 4


class _OddState(torch.optim.Optimizer):
    """Its update depends on state of every kind that a checkpoint can hold."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for parameter in group["params"]:
                state, gradient = self.state[parameter], parameter.grad
                state["step"] = state.get("step", 0) + 1
                state["velocity"] = (0.9 * state.get("velocity", 0) + gradient).bfloat16()
                state["row_scale"] = state.get("row_scale", 1) + gradient.abs().sum(1, keepdim=True)
                divisor = state["row_scale"] * state["step"] * group["calls"]
                parameter -= group["lr"] * state["velocity"] / divisor


class TwoOptimizers(Momentum):
    """One updates the matrices and AdamW the rest, as with Muon."""

    def build(self, parameters, strategy):
        matrices = [p for p in parameters.values() if p.dim() == 2]
        others = [p for p in parameters.values() if p.dim() != 2]
        defaults = {"lr": self.lr, "lr_scale": 10, "calls": 0}
        return [_OddState(matrices, defaults), torch.optim.AdamW(others, self.lr)]


def new_runs_with(**names):
    """Have new runs' recipes name another optimizer or schedule."""
    usual = defaults.new_recipe

    def new_recipe(*args):
        recipe, tokenizer = usual(*args)
        parts = {part: replace(getattr(recipe, part), name=name) for part, name in names.items()}
        return replace(recipe, **parts), tokenizer

    return mock.patch.object(defaults, "new_recipe", new_recipe)


def with_optimizer(optimizer, call, for_new_runs=True):
    with (
        mock.patch.dict(optimizers.OPTIMIZERS, other=optimizer),
        new_runs_with(optimizer="other" if for_new_runs else "adamw"),
    ):
        return call()


class Accuracy:
    def __init__(self, data):
        self.rows = data.loader.validation_batch

    def evaluate(self, trainer):
        def count_right(model, batch):
            guesses = target_logits(model, batch, static_shapes=False).argmax(1)
            return {"val_accuracy": (guesses == batch["targets"]).sum()}

        return evaluators.mean_per_target(trainer, self.rows, count_right)
