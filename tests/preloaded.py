"""What the fork server of `forks` imports. Nothing else imports this."""

import gc
import importlib.util

_MODELS = ("gpt2", "llama", "bert", "roberta", "modernbert", "longformer", "big_bird")
_MODULES = (
    *("pytest", "torch._dynamo", "torch.distributed.fsdp", "peft"),
    *(f"transformers.models.{name}.modeling_{name}" for name in _MODELS),
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto"),
)

gc.disable()
for module in _MODULES:
    if importlib.util.find_spec(module):  # XLA's environment lacks peft.
        importlib.import_module(module)
gc.freeze()  # Otherwise a fork's first collection would copy every page.
gc.enable()
