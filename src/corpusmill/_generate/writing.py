"""Having a causal model write, for several prompts at once, until each of them stops."""

from collections.abc import Callable
from typing import Any

import tokenizers
import torch
import transformers

from corpusmill._generate.prompts import Prompt
from corpusmill._generate.settings import WritingSettings
from corpusmill._tokenize.tokenizer import Tokenizer


class Draft:
    """What the model has written so far for one prompt."""

    def __init__(self, prompt: Prompt, backend: tokenizers.Tokenizer) -> None:
        self.prompt, self._backend = prompt, backend
        self.ids: list[int] = []
        self.has_stopped = False  # The model itself has ended its text.

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.ids) >= self.prompt.limit

    @property
    def lead(self) -> str:
        return self._decode([])

    @property
    def text(self) -> str:
        """The prompt's lead with what the model wrote, up to the text that stops it."""
        text, stop = self._decode(self.ids), self.prompt.stop_text
        end = text.find(stop, len(self.lead)) if stop else -1
        return text if end < 0 else text[:end]

    def add(self, id: int) -> None:
        if id in self.prompt.stop_ids:
            self.has_stopped = True
            return
        self.ids.append(id)
        if stop := self.prompt.stop_text:
            self.has_stopped = stop in self._decode(self.ids)[len(self.lead) :]

    def _decode(self, ids: list[int]) -> str:
        return str(self._backend.decode([*self.prompt.lead, *ids], skip_special_tokens=False))


class Writer:
    def __init__(
        self, model: Any, tokenizer: Tokenizer, seq_len: int, settings: WritingSettings
    ) -> None:
        self._model, self._seq_len = model, seq_len
        self._backend = tokenizers.Tokenizer.from_buffer(tokenizer.json)
        how: dict[str, Any] = {"do_sample": False}
        if settings.temperature:
            how = {"do_sample": True, "temperature": settings.temperature, "top_k": settings.top_k}
            how["top_p"] = settings.top_p
        how["repetition_penalty"] = settings.repetition_penalty
        # What is not given stays as the model's own generation_config.json has it.
        self._how = {name: value for name, value in how.items() if value is not None}

    def write(
        self, prompts: list[Prompt], watch: Callable[[Draft], None] = lambda draft: None
    ) -> list[Draft]:
        """`watch` is called after each new token."""
        drafts = [Draft(prompt, self._backend) for prompt in prompts]
        while unfinished := [draft for draft in drafts if not draft.is_done]:
            self._write_to_end_of_row(unfinished, watch)
        return drafts

    def _write_to_end_of_row(self, drafts: list[Draft], watch: Callable[[Draft], None]) -> None:
        seq_len, device = self._seq_len, self._model.device
        # Once a text fills a row, its context moves on by half a row at a time.
        texts = (draft.prompt.ids + draft.ids for draft in drafts)
        rows = [ids if len(ids) < seq_len else ids[-(seq_len // 2) :] for ids in texts]
        width = max(map(len, rows))
        # A row is padded with its own first token, so that the penalty meets no other.
        ids = torch.tensor([row[:1] * (width - len(row)) + row for row in rows])
        mask = torch.arange(width) >= torch.tensor([[width - len(row)] for row in rows])

        def take_tokens(so_far: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
            for draft, id in zip(drafts, so_far[:, -1].tolist(), strict=True):
                if not draft.is_done:
                    draft.add(id)
                    watch(draft)
            return torch.tensor([draft.is_done for draft in drafts], device=device)

        stop_ids = drafts[0].prompt.stop_ids
        self._model.generate(
            ids.to(device),
            attention_mask=mask.long().to(device),
            max_new_tokens=seq_len - width,
            eos_token_id=stop_ids,
            pad_token_id=stop_ids[0],
            stopping_criteria=transformers.StoppingCriteriaList([take_tokens]),
            num_beams=1,
            **self._how,
        )
