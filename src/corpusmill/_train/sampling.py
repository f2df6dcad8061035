"""Trying a run's model: continuing a prompt, answering it, or filling in its masks."""

import re
from typing import Any

import tokenizers
import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.hashing import seed_of
from corpusmill._model.building import silence_transformers
from corpusmill._shape.chat import ChatTemplate
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train.run import Run
from corpusmill._train.saved_model import chat_stop_ids, chat_template_of, load_trained
from corpusmill._train.settings import SampleSettings

_GUESSES = 5  # This many candidates are listed for each mask.


def sample(run: Run, prompt: str, settings: SampleSettings, console: Console) -> dict[str, Any]:
    """Return what `sample --json` prints."""
    prompt = prompt.encode(errors="replace").decode()  # The tokenizer refuses lone surrogates.
    with explain_os_errors(run), silence_transformers(), torch.no_grad(), torch.random.fork_rng([]):
        state = run.read_state()
        model, tokenizer, step = load_trained(run, state, console)
        assert state.recipe
        sampler = _Sampler(model, tokenizer, state.recipe.seq_len, settings)
        torch.manual_seed(seed_of("sample", settings.seed))
        if state.recipe.row_objective == "mlm":
            return sampler.fill_masks(prompt) | {"step": step}
        chat = chat_template_of(state, tokenizer)
        text = sampler.answer(prompt, chat) if chat else sampler.complete(prompt)
        return {"text": text, "step": step}


class _Sampler:
    """Prompts a model in the form in which it saw its training text."""

    def __init__(
        self, model: Any, tokenizer: Tokenizer, seq_len: int, settings: SampleSettings
    ) -> None:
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
        mask_id = info.roles["mask"]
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
