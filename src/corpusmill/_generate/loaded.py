"""A model that is loaded for use: it writes, fills in masks, or labels."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers
import torch
import transformers

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.hashing import seed_of
from corpusmill._device.devices import choose_eager_device
from corpusmill._generate.prompts import USUAL_TOKENS, Prompt, Prompter
from corpusmill._generate.settings import WritingSettings
from corpusmill._generate.writing import Writer
from corpusmill._model.building import silence_transformers
from corpusmill._model.families import family_of
from corpusmill._model.heads import pipeline_task
from corpusmill._run.pretrained import RunModel, Weights, open_pretrained
from corpusmill._run.recipe import Task
from corpusmill._run.saved_tokenizer import chat_template_of, task_tokenizer_config
from corpusmill._shape.chat_templates import Message
from corpusmill._tokenize.tokenizer import Tokenizer

_LONGEST_CONTEXT = 4096  # This is used for a model that sets no limit.

_GUESSES = 5  # This many candidates are listed for each mask.


class Labeller:
    """Runs a classifier or tagger as its users will, in a pipeline."""

    def __init__(self, source: RunModel, model: Any) -> None:
        task, self._head = source.recipe.objective, source.recipe.objective.head
        assert isinstance(task, Task)
        self.text_keys, self._described = task.text_keys, source.described
        tokenizer = transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
            tokenizer_object=tokenizers.Tokenizer.from_buffer(source.tokenizer.json),
            **task_tokenizer_config(source.tokenizer, model.config, task),
        )
        make_pipeline: Any = transformers.pipeline
        name = pipeline_task(model.config, self._head)
        self._run = make_pipeline(name, model, tokenizer=tokenizer, device=model.device)

    def label_prompt(self, prompt: str) -> dict[str, Any]:
        """A tab separates two texts."""
        texts = prompt.split("\t", len(self.text_keys) - 1)
        if not prompt.strip() or len(texts) != len(self.text_keys):
            form = "a text" if len(self.text_keys) == 1 else "two texts with a tab between them"
            raise CorpusmillError(f"{self._described} labels {form}. Give that as the prompt.")
        return self.label(texts)

    def label(self, texts: list[str]) -> dict[str, Any]:
        if self._head == "tag":
            return {"text": self._tag(texts[0].split())}
        given = dict(zip(("text", "text_pair"), texts, strict=False))
        guesses = self._run(given, top_k=_GUESSES, truncation=True)
        labels = [{"label": guess["label"], "probability": guess["score"]} for guess in guesses]
        return {"text": labels[0]["label"], "labels": labels}

    def _tag(self, words: list[str]) -> str:
        tokens = self._run(words, is_split_into_words=True, ignore_labels=[])[0] if words else []
        tags = {token["start"]: token["entity"] for token in reversed(tokens)}
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        return "\n".join(f"{w}\t{tags.get(at, '_')}" for w, at in zip(words, starts, strict=False))


class MaskFiller:
    def __init__(self, model: Any, tokenizer: Tokenizer, seq_len: int) -> None:
        self._model, self._info, self._seq_len = model, tokenizer.info, seq_len
        self._backend = tokenizers.Tokenizer.from_buffer(tokenizer.json)

    def fill(self, prompt: str) -> dict[str, Any]:
        """Accept either usual spelling of the mask. A prompt without one gets one at its end."""
        info, backend = self._info, self._backend
        mask = str(backend.id_to_token(info.mask))
        *before, last = re.split(rf"\[MASK\]|<mask>|{re.escape(mask)}", prompt)
        if not before:
            before, last = [last], ""
        text = mask.join([*map(str.rstrip, before), last])
        ids = [*info.prefix, *backend.encode(text, add_special_tokens=False).ids, *info.suffix]
        if len(ids) > self._seq_len:
            raise CorpusmillError(
                f"The prompt has {len(ids)} tokens, the model's rows {self._seq_len}. Shorten it."
            )
        inputs = torch.tensor([ids], device=self._model.device)
        logits = self._model(input_ids=inputs).logits[0, :, : info.vocab_size]
        logits[:, info.special] = -torch.inf
        masks = []
        for position in [position for position, id in enumerate(ids) if id == info.mask]:
            probabilities, best = logits[position].softmax(0).topk(_GUESSES)
            guesses = zip(best.tolist(), probabilities.tolist(), strict=True)
            masks.append(
                [{"token": backend.decode([id]).strip(), "probability": p} for id, p in guesses]
            )
            ids[position] = int(best[0])
        return {"text": backend.decode(ids).strip(), "masks": masks}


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
