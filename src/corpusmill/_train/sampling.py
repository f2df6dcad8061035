"""Trying a model: it continues a prompt, answers it, fills in its masks or labels it."""

import re
from itertools import accumulate
from typing import Any

import tokenizers
import torch
import transformers

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.hashing import seed_of
from corpusmill._model.building import silence_transformers
from corpusmill._model.families import family_of
from corpusmill._model.heads import pipeline_task
from corpusmill._shape.chat import ChatTemplate
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train.pretrained import RunModel, open_pretrained
from corpusmill._train.saved_model import chat_stop_ids, chat_template_of, task_tokenizer_config
from corpusmill._train.settings import SampleSettings

_GUESSES = 5  # This many candidates are listed for each mask.
_LONGEST_CONTEXT = 4096  # This is used for a model that sets no limit.


def sample(name: str, prompt: str, settings: SampleSettings, console: Console) -> dict[str, Any]:
    """Return what `sample --json` prints."""
    prompt = prompt.encode(errors="replace").decode()  # The tokenizer refuses lone surrogates.
    with (
        explain_os_errors(name),
        silence_transformers(),
        torch.no_grad(),
        torch.random.fork_rng([]),
    ):
        source = open_pretrained(name)
        tokenizer = source.tokenizer
        if isinstance(source, RunModel) and source.recipe.task:
            return _label(source, prompt, console)
        model, step, _ = source.load_language_model(console)
        sampler = _Sampler(model, tokenizer, source.seq_len or _LONGEST_CONTEXT, settings, console)
        torch.manual_seed(seed_of("sample", settings.seed))
        if family_of(model.config).is_masked:
            return sampler.fill_masks(prompt) | {"step": step}
        # A run is known to have seen chats or not. Of another model, only its template tells.
        is_chat = not isinstance(source, RunModel) or source.corpus.has_chats
        chat = chat_template_of(tokenizer) if is_chat and not settings.no_chat else None
        text = sampler.answer(prompt, chat) if chat else sampler.complete(prompt)
        return {"text": text, "step": step}


def _label(source: RunModel, prompt: str, console: Console) -> dict[str, Any]:
    """Run a classifier or tagger as its users will, in a pipeline. A tab separates two texts."""
    task, head = source.recipe.task, source.recipe.head
    assert task
    texts = prompt.split("\t", len(task.text_keys) - 1)
    if not prompt.strip() or len(texts) != len(task.text_keys):
        form = "a text" if len(task.text_keys) == 1 else "two texts with a tab between them"
        raise CorpusmillError(f"{source.described} labels {form}. Give that as the prompt.")
    model, step, _ = source.load(console)
    tokenizer = transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizers.Tokenizer.from_buffer(source.tokenizer.json),
        **task_tokenizer_config(source.tokenizer, model.config, task),
    )
    make_pipeline: Any = transformers.pipeline
    run = make_pipeline(pipeline_task(model.config, head), model, tokenizer=tokenizer, device="cpu")
    if head == "tag":
        words = prompt.split()
        tokens = run(words, is_split_into_words=True, ignore_labels=[])[0]
        tags = {token["start"]: token["entity"] for token in reversed(tokens)}
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        lines = [f"{word}\t{tags.get(at, '_')}" for word, at in zip(words, starts, strict=False)]
        return {"text": "\n".join(lines), "step": step}
    given = dict(zip(("text", "text_pair"), texts, strict=False))
    guesses = run(given, top_k=_GUESSES, truncation=True)
    labels = [{"label": guess["label"], "probability": guess["score"]} for guess in guesses]
    return {"text": labels[0]["label"], "labels": labels, "step": step}


class _Sampler:
    """Prompts a model in the form in which it saw its training text."""

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        seq_len: int,
        settings: SampleSettings,
        console: Console,
    ) -> None:
        self._console = console
        self._model = model
        self._tokenizer = tokenizer
        self._backend = tokenizers.Tokenizer.from_buffer(tokenizer.json)
        self._seq_len = seq_len
        self._settings = settings

    def complete(self, prompt: str) -> str:
        """Return the prompt with its continuation."""
        info = self._tokenizer.info
        ids = self._encode(prompt)
        if ids[: len(info.prefix)] == info.prefix:  # The user may have typed the BOS.
            ids = ids[len(info.prefix) :]
        stop_ids = [info.eos or 0]
        # A model without a BOS has only ever seen a row begin with text.
        context = (info.prefix + ids) or self._encode("\n") or stop_ids
        return self._decode(ids + self._generate(context, stop_ids))

    def answer(self, prompt: str, chat: ChatTemplate) -> str:
        """Return only the assistant's turn."""
        text = chat.text([{"role": "user", "content": prompt}], add_generation_prompt=True)
        stop_ids = chat_stop_ids(chat, self._tokenizer)
        return self._decode(self._generate(self._encode(text), stop_ids))

    def fill_masks(self, prompt: str) -> dict[str, Any]:
        """Accept either usual spelling of the mask. A prompt without one gets one at its end."""
        info, backend = self._tokenizer.info, self._backend
        mask_id = info.mask
        mask = re.escape(str(backend.id_to_token(mask_id)))
        texts = re.split(rf"\[MASK\]|<mask>|{mask}", prompt)
        if len(texts) == 1:
            texts.append("")
        ids = list(info.prefix)
        for text in texts[:-1]:
            ids += [*self._encode(text.rstrip()), mask_id]
        ids += self._encode(texts[-1]) + info.suffix
        if len(ids) > self._seq_len:
            raise CorpusmillError(
                f"The prompt has {len(ids)} tokens, the model's rows {self._seq_len}. Shorten it."
            )
        logits = self._model(input_ids=torch.tensor([ids])).logits[0, :, : info.vocab_size]
        logits[:, info.special] = -torch.inf
        masks = []
        for position in [position for position, id in enumerate(ids) if id == mask_id]:
            probabilities, best = logits[position].softmax(0).topk(_GUESSES)
            guesses = zip(best.tolist(), probabilities.tolist(), strict=True)
            masks.append(
                [{"token": backend.decode([id]).strip(), "probability": p} for id, p in guesses]
            )
            ids[position] = int(best[0])
        return {"text": backend.decode(ids).strip(), "masks": masks}

    def _generate(self, prompt: list[int], stop_ids: list[int]) -> list[int]:
        """Return the new ids, without the one that stopped them."""
        settings, seq_len = self._settings, self._seq_len
        how: dict[str, Any] = {"do_sample": False}
        if settings.temperature:
            how = {"do_sample": True, "temperature": settings.temperature, "top_k": settings.top_k}
        if len(prompt) >= seq_len:
            self._console.warn(
                f"the prompt has {len(prompt):,} tokens and the model's rows {seq_len:,}, so it "
                f"reads only the last {seq_len // 2:,}. Shorten the prompt."
            )
        ids, limit = list(prompt), len(prompt) + settings.tokens
        while len(ids) < limit:
            # Once the text fills a row, the context moves on by half a row at a time.
            context = torch.tensor([ids if len(ids) < seq_len else ids[-(seq_len // 2) :]])
            output = self._model.generate(
                context,
                attention_mask=torch.ones_like(context),
                max_new_tokens=min(limit - len(ids), seq_len - context.shape[1]),
                eos_token_id=stop_ids,
                pad_token_id=stop_ids[0],
                **how,
            )
            ids += output[0, context.shape[1] :].tolist()
            if ids[-1] in stop_ids:
                ids.pop()
                break
        return ids[len(prompt) :]

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids

    def _decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))
