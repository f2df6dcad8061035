"""A model that is loaded for use: it writes, fills in masks, or labels."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import tokenizers
import torch
from msgspec.structs import replace

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.hashing import seed_of
from corpusmill._device.devices import choose_eager_device, keeping_generators
from corpusmill._generate.cases import Case
from corpusmill._generate.labelling import Labeller
from corpusmill._generate.prompts import USUAL_TOKENS, Prompt, Prompter
from corpusmill._generate.scoring import Written
from corpusmill._generate.settings import WritingSettings
from corpusmill._generate.writing import Writer
from corpusmill._model.building import silence_transformers
from corpusmill._model.families import family_of
from corpusmill._run.folder import PromptTemplate
from corpusmill._run.pretrained import Weights, open_pretrained, run_behind
from corpusmill._run.reading import readings_of
from corpusmill._run.recipe import Embed
from corpusmill._run.saved_tokenizer import chat_template_of
from corpusmill._run.serving import explain_full_device, load_for_use
from corpusmill._shape.chat_templates import Message
from corpusmill._shape.template import parse
from corpusmill._tasks.predicting import Predictor, task_of
from corpusmill._tokenize.tokenizer import Tokenizer

_LONGEST_CONTEXT = 4096  # This is used for a model that sets no limit.

_GUESSES = 5  # This many candidates are listed for each mask.
USUAL_TEMPERATURE = 0.8
_TIMES_THE_TRUTH = 2
_COMPLETION = PromptTemplate("{prompt}{completion}")
_TITLES = {"user": "Question", "assistant": "Answer"}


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
        logits = self._model(input_ids=inputs).logits[0, :, : info.vocab_size].float()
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

    def __init__(
        self, name: str, settings: WritingSettings, console: Console, precision: str = "auto"
    ) -> None:
        self._console, self._precision = console, precision
        self.device = choose_eager_device(settings.device, "sample")
        self.source = source = open_pretrained(name)
        self.task, self.run = task_of(source), run_behind(source)
        if self.run and isinstance(self.run.recipe.objective, Embed):
            self.run.require_language_model()
        if settings.temperature is None:  # An answer that was learnt is not left to chance.
            is_exact = self.run and self.run.recipe.learns_answers
            settings = replace(settings, temperature=0 if is_exact else USUAL_TEMPERATURE)
        self.settings = settings
        self.is_causal = not self.task and not family_of(source.config).is_masked
        self.template = source.prompt_template if self.is_causal else None
        # A run is known to have seen chats or not. Of another model, only its template tells.
        is_chat = self.run.corpus.has_chats if self.run else not self.template
        wants_chat = self.is_causal and is_chat and not settings.no_chat
        self.chat = chat_template_of(source.tokenizer) if wants_chat else None
        if settings.system and not self.chat:
            raise CorpusmillError(f"--system is for a chat, and {name} has none. Leave it out.")
        self._seq_len = source.seq_len or _LONGEST_CONTEXT

    @cached_property
    def weights(self) -> Weights:
        head = self.task.head if self.task else "language"
        return load_for_use(self.source, self.device, self._console, head, self._precision)

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.source.tokenizer, self._seq_len, self.settings.tokens)

    @cached_property
    def writer(self) -> Writer:
        return Writer(self.weights.model, self.source.tokenizer, self._seq_len, self.settings)

    @cached_property
    def mask_filler(self) -> MaskFiller:
        return MaskFiller(self.weights.model, self.source.tokenizer, self._seq_len)

    def labeller(self, texts: int) -> Labeller:
        """A model that is no run does not say whether it reads one text or two."""
        assert self.task
        task = replace(self.task, text_keys=self.task.text_keys or ["text"] * texts)
        return Labeller(Predictor.of_loaded(self.source, self.weights, task))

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

    def limit_for(self, case: Case) -> int | None:
        """The truth says how long a text should be. One that never ends would drown the others."""
        if self.settings.tokens or not case.has_truth:
            return None
        needed = _TIMES_THE_TRUTH * len(self.prompter.continuing(case.truth).ids)
        return min(max(USUAL_TOKENS, needed), _LONGEST_CONTEXT)

    def prompt_of(self, case: Case) -> Prompt:
        """Ask as the model was trained to be asked, or else in a form that any model can follow."""
        prompter, template, given = self.prompter, self.template, dict(case.given)
        is_chat = case.name == "assistant"
        keys = parse(template.text)[1] if template else []
        if template and case.name in keys and given.keys() >= set(keys[: keys.index(case.name)]):
            return prompter.filling(template, given, case.name)
        lines = [f"{_TITLES.get(name, name)}: {text}" for name, text in case.given]
        question = "\n".join([*lines, f"{_TITLES.get(case.name, case.name)}:"])
        if self.chat:
            turns = case.given if is_chat else [("user", question)]
            messages = [{"role": role, "content": text} for role, text in turns]
            first = [] if turns[0][0] == "system" else self.first_messages()
            return prompter.answering(self.chat, first + messages, USUAL_TOKENS)
        if template and is_chat and len(keys) == 2:
            return prompter.filling(template, {keys[0]: case.given[-1][1]}, keys[1])
        if is_chat and self._knows_completions:
            prompt = prompter.filling(_COMPLETION, {"prompt": case.given[-1][1]}, "completion")
            return prompt._replace(limit=self.settings.tokens or USUAL_TOKENS)
        prompt = prompter.filling(_COMPLETION, {"prompt": question}, "completion")
        return prompt._replace(limit=self.settings.tokens or USUAL_TOKENS, stop_text="\n")

    @cached_property
    def _knows_completions(self) -> bool:
        return any("examples" in own or "completion_key" in own for own in readings_of(self.source))

    def write(self, cases: Sequence[Case], prompt_of: Callable[[Case], Prompt]) -> list[Written]:
        pairs = zip(map(prompt_of, cases), map(self.limit_for, cases), strict=True)
        prompts = [prompt._replace(limit=limit or prompt.limit) for prompt, limit in pairs]
        return [
            Written(d.text.removeprefix(d.lead).strip(), bool(d.prompt.cut), not d.has_stopped)
            for d in self.writer.write(prompts)
        ]


@contextmanager
def using(name: str, settings: WritingSettings, console: Console) -> Iterator[LoadedModel]:
    with (
        explain_os_errors(name),
        silence_transformers(),
        torch.no_grad(),
        keeping_generators(),
    ):
        model = LoadedModel(name, settings, console)
        remedy = "Give a shorter prompt, a lower --batch-size for --input, or --device cpu"
        with explain_full_device(name, model.device, remedy):
            yield model
