"""A model that is loaded for use, with the forms of prompt that it knows."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.hashing import seed_of
from corpusmill._device.devices import choose_eager_device
from corpusmill._generate.encoders import Labeller, MaskFiller
from corpusmill._generate.prompts import USUAL_TOKENS, Prompt, Prompter
from corpusmill._generate.settings import WritingSettings
from corpusmill._generate.writing import Writer
from corpusmill._model.building import silence_transformers
from corpusmill._model.families import family_of
from corpusmill._run.pretrained import RunModel, Weights, open_pretrained
from corpusmill._run.recipe import Task
from corpusmill._run.saved_tokenizer import chat_template_of
from corpusmill._shape.chat_templates import Message

_LONGEST_CONTEXT = 4096  # This is used for a model that sets no limit.


def encodable(text: str) -> str:
    """The tokenizer refuses lone surrogates."""
    return text.encode(errors="replace").decode()


class LoadedModel:
    """The weights are read when they are first needed, so that mistakes are found before that."""

    def __init__(self, name: str, settings: WritingSettings, console: Console) -> None:
        self.settings, self._console = settings, console
        self._device = choose_eager_device(settings.device, "sample")
        self.source = source = open_pretrained(name)
        self.is_fine_tuned = isinstance(source, RunModel) and isinstance(
            source.recipe.objective, Task
        )
        self.is_causal = not self.is_fine_tuned and not family_of(source.config).is_masked
        self.template = source.prompt_template if self.is_causal else None
        # A run is known to have seen chats or not. Of another model, only its template tells.
        is_chat = source.corpus.has_chats if isinstance(source, RunModel) else not self.template
        wants_chat = self.is_causal and is_chat and not settings.no_chat
        self.chat = chat_template_of(source.tokenizer) if wants_chat else None
        if settings.system and not self.chat:
            raise CorpusmillError(f"--system is for a chat, and {name} has none. Leave it out.")
        self._seq_len = source.seq_len or _LONGEST_CONTEXT

    @cached_property
    def weights(self) -> Weights:
        load = self.source.load if self.is_fine_tuned else self.source.load_language_model
        weights = load(self._console)
        weights.model.to(self._device)
        return weights

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.source.tokenizer, self._seq_len, self.settings.tokens)

    @cached_property
    def writer(self) -> Writer:
        return Writer(self.weights.model, self.source.tokenizer, self._seq_len, self.settings)

    @cached_property
    def mask_filler(self) -> MaskFiller:
        return MaskFiller(self.weights.model, self.source.tokenizer, self._seq_len)

    @cached_property
    def labeller(self) -> Labeller:
        assert isinstance(self.source, RunModel)
        return Labeller(self.source, self.weights.model)

    def seed(self, *parts: object) -> None:
        self.weights  # noqa: B018  (Loading draws random numbers too.)
        torch.manual_seed(seed_of("sample", self.settings.seed, *parts))

    def first_messages(self) -> list[Message]:
        system = self.settings.system
        return [{"role": "system", "content": encodable(system)}] if system else []

    def prompt_for(self, text: str) -> Prompt:
        """A chat model answers a text, and any other continues it."""
        if not self.chat:
            return self.prompter.continuing(text)
        messages = [*self.first_messages(), {"role": "user", "content": text}]
        return self.prompter.answering(self.chat, messages, USUAL_TOKENS)


@contextmanager
def using(name: str, settings: WritingSettings, console: Console) -> Iterator[LoadedModel]:
    with (
        explain_os_errors(name),
        silence_transformers(),
        torch.no_grad(),
        torch.random.fork_rng([]),
    ):
        yield LoadedModel(name, settings, console)
