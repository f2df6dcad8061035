"""Trying a run's model: continuing a prompt, or filling in its masks."""

import re
from typing import Any

import tokenizers
import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.hashing import seed_of
from corpusmill._tokenize.tokenizer import TokenizerInfo
from corpusmill._train.chatting import chat_of, stops_of
from corpusmill._train.models import library_silenced
from corpusmill._train.run import Run
from corpusmill._train.settings import SampleSettings
from corpusmill._train.trained import load_trained

_GUESSES = 5


def sample(run: Run, prompt: str, settings: SampleSettings, console: Console) -> dict[str, Any]:
    prompt = prompt.encode(errors="replace").decode()
    with explain_os_errors(run), library_silenced(), torch.no_grad(), torch.random.fork_rng([]):
        record = run.record()
        model, tokenizer, step = load_trained(run, record, console)
        assert record.recipe
        coder = tokenizers.Tokenizer.from_buffer(tokenizer.json)
        torch.manual_seed(seed_of("sample", settings.seed))
        seq_len = record.recipe.seq_len
        if record.recipe.objective == "mlm":
            return _fill(model, coder, tokenizer.info, prompt, seq_len) | {"step": step}
        if chat := chat_of(record, tokenizer):
            asked = chat.text([{"role": "user", "content": prompt}], add_generation_prompt=True)
            ids = coder.encode(asked, add_special_tokens=False).ids
            said = _continue(model, ids, stops_of(chat, tokenizer), seq_len, settings)
        else:
            info, given = tokenizer.info, coder.encode(prompt, add_special_tokens=False).ids
            given = given[len(info.prefix) :] if given[: len(info.prefix)] == info.prefix else given
            # With no BOS, a model has only ever seen a row begin with text.
            ids = info.prefix + given or coder.encode("\n", add_special_tokens=False).ids
            stops = [info.eos or 0]
            said = given + _continue(model, ids or stops, stops, seq_len, settings)
        return {"text": coder.decode(said, skip_special_tokens=False), "step": step}


def _continue(
    model: Any, prompt: list[int], stops: list[int], seq_len: int, settings: SampleSettings
) -> list[int]:
    ids, start = list(prompt), len(prompt)
    draws: dict[str, Any] = {"do_sample": False}
    if settings.temperature:
        draws = {"do_sample": True, "temperature": settings.temperature, "top_k": settings.top_k}
    while (left := settings.tokens - (len(ids) - start)) > 0:
        # Past the row length the context moves on by half a row.
        context = torch.tensor([ids if len(ids) < seq_len else ids[-(seq_len // 2) :]])
        out = model.generate(
            context,
            attention_mask=torch.ones_like(context),
            max_new_tokens=min(left, seq_len - context.shape[1]),
            eos_token_id=stops,
            pad_token_id=stops[0],
            **draws,
        )
        ids += out[0, context.shape[1] :].tolist()
        if ids[-1] in stops:
            ids.pop()
            break
    return ids[start:]


def _fill(model: Any, coder: Any, info: TokenizerInfo, prompt: str, seq_len: int) -> dict[str, Any]:
    """Either usual spelling of the mask works. A prompt without one gets one at its end."""
    mask = coder.id_to_token(info.roles["mask"])
    pieces = re.split(rf"\[MASK\]|<mask>|{re.escape(mask)}", prompt)
    pieces = pieces if len(pieces) > 1 else [prompt, ""]
    ids = list(info.prefix)
    for piece in pieces[:-1]:
        ids += [*coder.encode(piece.rstrip(), add_special_tokens=False).ids, info.roles["mask"]]
    ids += coder.encode(pieces[-1], add_special_tokens=False).ids + info.suffix
    if len(ids) > seq_len:
        raise CorpusmillError(
            f"The prompt has {len(ids)} tokens, the model's rows {seq_len}. Shorten it."
        )
    logits = model(input_ids=torch.tensor([ids])).logits[0, :, : info.vocab_size]
    logits[:, info.special] = -torch.inf
    masks = []
    for at in (at for at, id in enumerate(ids) if id == info.roles["mask"]):
        chances, best = logits[at].softmax(0).topk(_GUESSES)
        pairs = zip(best.tolist(), chances.tolist(), strict=True)
        masks.append([{"token": coder.decode([id]).strip(), "probability": p} for id, p in pairs])
        ids[at] = int(best[0])
    return {"text": coder.decode(ids).strip(), "masks": masks}
