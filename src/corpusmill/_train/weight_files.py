"""The weights of model/, from a model that is split.

The first rank collects a tensor at a time in the host's memory, and writes a file whenever it has
enough. It needs no other rank's files.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from corpusmill._train.ranks import Ranks
from corpusmill._train.shards import Cut, Shard, weights

FILE_SIZE = 1 << 30


def _whole(shard: Shard, ranks: Ranks) -> Tensor | None:
    if not shard.cut:
        return shard.held.cpu() if ranks.is_first else None
    cuts, mine = ranks.gather(shard.cut, Cut), shard.held.cpu().contiguous()
    if not ranks.is_first:
        ranks.bring(mine, ranks.rank)
        return None
    whole = mine.new_empty(shard.shape)
    for rank, cut in enumerate(cuts):
        cut.put(ranks.bring(mine.new_empty(cut.held_shape), rank) if rank else mine, whole)
    return whole


@torch.no_grad()
def write_weights(folder: Path, model: Any, ranks: Ranks) -> None:
    """And the configuration, as `save_pretrained` would. All ranks call this."""
    files: list[dict[str, Shard]] = []
    total = room = 0
    for name, shard in weights(model):
        if (size := math.prod(shard.shape) * shard.held.element_size()) > room:
            files.append({})
            room = FILE_SIZE
        files[-1][name] = shard
        total, room = total + size, room - size
    places: dict[str, str] = {}
    for number, shards in enumerate(files, start=1):
        file = f"model-{number:05d}-of-{len(files):05d}" if len(files) > 1 else "model"
        places |= dict.fromkeys(shards, f"{file}.safetensors")
        tensors: dict[str, Any] = {name: _whole(shard, ranks) for name, shard in shards.items()}
        with ranks.apart():
            if ranks.is_first:
                folder.mkdir(exist_ok=True)
                save_file(tensors, folder / f"{file}.safetensors", {"format": "pt"})
        tensors.clear()
    with ranks.apart():
        if ranks.is_first:
            _describe(folder, model, places, total)


def _describe(folder: Path, model: Any, places: dict[str, str], total: int) -> None:
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if len(set(places.values())) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
