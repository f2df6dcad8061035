"""Trying a model that writes no text: it fills in a prompt's masks, or labels it."""

import re
from itertools import accumulate
from typing import Any

import tokenizers
import torch
import transformers

from corpusmill._base.errors import CorpusmillError
from corpusmill._model.heads import pipeline_task
from corpusmill._run.pretrained import RunModel
from corpusmill._run.recipe import Task
from corpusmill._run.saved_tokenizer import task_tokenizer_config
from corpusmill._tokenize.tokenizer import Tokenizer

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
