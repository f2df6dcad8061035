"""Trying the model on a few held-out prompts as it trains, so that the viewer can show it learn.

The prompts and the random draws are the same each time, so only the model differs. Training cannot
notice, since each step seeds its own dropout.
"""

import time
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from corpusmill._base.console import Console
from corpusmill._base.errors import first_line
from corpusmill._model.families import Batch
from corpusmill._model.forward import autocast, target_logits
from corpusmill._model.kernels import switching
from corpusmill._rows.masking import IGNORED
from corpusmill._run.checkpoints import Restored
from corpusmill._run.data import RunData
from corpusmill._run.folder import Run
from corpusmill._run.samples import Part, Samples, samples_of
from corpusmill._run.saved_tokenizer import chat_stop_ids, chat_template_of
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._train.callbacks import Callback
from corpusmill._train.micro_batches import count_rows, take_rows
from corpusmill._train.step import Trainer

_PROMPTS = 3
_SHORTEST_PROMPT = 8
_WRITTEN_TOKENS = 32
_SHOWN_MASKED_TOKENS = 64
_DRAWING = {"do_sample": True, "temperature": 0.7, "top_k": 40}
_TIME_SHARE = 0.01  # Between its start and its stop, a call spends at most this share on samples.


def can_sample(trainer: Trainer) -> bool:
    """Sharded weights would be gathered for each token, and XLA would compile for each."""
    return not (trainer.strategy.shards_weights or trainer.strategy.needs_static_shapes)


class Sampler(Callback):
    """Only rank 0 has one."""

    def __init__(self, run: Run, data: RunData, trainer: Trainer, console: Console) -> None:
        self._data, self._trainer, self._console = data, trainer, console
        self._journal = samples_of(run)
        self._texts = TokenTexts(data.tokenizer)
        self._next_time = 0.0
        self._has_failed = False

    def on_start(self, restored: Restored) -> None:
        if lines := self._journal.read():  # The steps after the checkpoint are taken again.
            self._journal.rewrite(line for line in lines if line.step <= restored.step > 0)

    def on_evaluation(self, step: int, is_last: bool) -> None:
        recipe, began = self._data.recipe, time.monotonic()
        is_noise = step == 0 and not recipe.start.source
        if self._has_failed or is_noise or (began < self._next_time and not is_last):
            return
        try:
            rows = self._data.loader.rows_to_sample()
            samples = self._fill(rows) if recipe.objective.rows_like == "mlm" else self._write(rows)
            self._journal.append(Samples(step, samples))
        except Exception as error:  # Any architecture may be trained, and no sample is worth a run.
            self._has_failed = True
            self._console.warn(f"the viewer gets no samples of this model ({first_line(error)}).")
        self._next_time = began + (time.monotonic() - began) / _TIME_SHARE

    def _fill(self, rows: Batch) -> list[list[Part]]:
        """Guess the targets of whole rows, since some models attend otherwise in short ones."""
        trainer, samples = self._trainer, []

        def guess(model: Any, batch: Batch) -> dict[str, Tensor]:
            logits = target_logits(model, batch, static_shapes=False)
            return {"ids": logits[:, : self._texts.info.vocab_size].argmax(1)}

        for number in range(min(_PROMPTS, count_rows(rows))):
            row = take_rows(rows, range(number, number + 1))
            (batch,) = trainer.objective.make_inputs(row)
            is_target, guessed = row["labels"][0] != IGNORED, row["input_ids"][0].clone()
            guessed[is_target] = trainer.forward(batch, guess)["ids"].cpu()
            size = min(_SHOWN_MASKED_TOKENS, _first_piece_size(row))
            originals = self._texts.texts(
                row["labels"][0].where(is_target, guessed)[:size].tolist()
            )
            parts = []
            for is_guess, positions in groupby(range(size), is_target.tolist().__getitem__):
                places = list(positions)
                original = "".join(originals[place] for place in places)
                guess_text = "".join(self._texts.texts(guessed[places].tolist()))
                parts.append(Part(guess_text, True, original) if is_guess else Part(original))
            samples.append(parts)
        return samples

    def _write(self, rows: Batch) -> list[list[Part]]:
        trainer, tokenizer, seq_len = (
            self._trainer,
            self._data.tokenizer,
            self._data.recipe.data.seq_len,
        )
        prompts = _prompts_in({name.removeprefix("chosen_"): x for name, x in rows.items()})
        width = max(map(len, prompts))
        ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
        has_chats = any(corpus.holds["chats"] for corpus in self._data.corpora.members)
        chat = chat_template_of(tokenizer) if has_chats else None
        stop_ids = chat_stop_ids(chat, tokenizer) if chat else [tokenizer.info.eos or 0]
        trainer.strategy.seed(0)
        with switching.stock_attention(trainer.model), autocast(trainer.device, trainer.precision):
            written = trainer.model.generate(
                ids.to(trainer.device),
                attention_mask=mask.long().to(trainer.device),
                max_new_tokens=min(_WRITTEN_TOKENS, seq_len - width),
                **({"do_sample": False} if self._data.recipe.learns_answers else _DRAWING),
                num_beams=1,
                use_cache=True,
                eos_token_id=stop_ids,
                pad_token_id=stop_ids[0],
            )
        samples = []
        for prompt, new in zip(prompts, written[:, width:].tolist(), strict=True):
            size = next((at + 1 for at, id in enumerate(new) if id in stop_ids), len(new))
            texts = self._texts.texts(prompt + new[:size])
            given, answer = "".join(texts[: len(prompt)]), "".join(texts[len(prompt) :])
            samples.append([Part(given), Part(answer, True)])
        return samples


def _first_piece_size(row: Batch) -> int:
    positions = row["position_ids"][0]
    return int((positions == torch.arange(len(positions))).cumprod(0).sum())


def _prompts_in(rows: Batch) -> list[list[int]]:
    """Take a row's first words, or all that comes before its answer. The shortest will do."""
    prompts = []
    for number in range(count_rows(rows)):
        row = take_rows(rows, range(number, number + 1))
        size = int((row["labels"][0] != IGNORED).int().argmax())
        if size <= 1:  # All of the text is trained on.
            size = min(_SHORTEST_PROMPT, max(1, _first_piece_size(row) // 2))
        prompts.append(row["input_ids"][0, :size].tolist())
    return sorted(prompts, key=lambda ids: max(len(ids), _SHORTEST_PROMPT))[:_PROMPTS]
