"""Made-up rows for trials and timings. They need no corpus, so a verdict holds for any."""

from typing import Any

import torch

from corpusmill._model.families import Batch, BigBird, family_of
from corpusmill._rows.masking import IGNORED

# The rows take turns at these: each number is a piece's share of the row, and the rest is padding.
_LAYOUTS = ((0.59, 0.07, 0.31), (1.0,), (0.23, 0.77), (0.02, 0.5, 0.19, 0.28))


def trial_rows(config: Any, rows: int, length: int, mask_probability: float) -> Batch:
    """Return rows of random tokens, in uneven pieces and with padding, as a corpus gives them."""
    family, generator = family_of(config), torch.Generator().manual_seed(0)
    positions, mask = torch.zeros(2, rows, length, dtype=torch.long)
    for row in range(rows):
        shares = _LAYOUTS[row % len(_LAYOUTS)]
        if isinstance(family, BigBird) or not family.keeps_documents_apart:
            shares = (sum(shares),)
        start = 0
        for share in shares:
            stop = min(length, start + max(2, int(share * length)))
            if start < stop:
                positions[row, start:stop], mask[row, start:stop] = torch.arange(stop - start), 1
            start = stop + family.gap(config)

    ids = torch.randint(config.get_text_config().vocab_size, (rows, length), generator=generator)
    ids[mask == 0] = getattr(config, "pad_token_id", None) or 0
    is_target = positions > 0
    if family.is_masked:
        is_target &= torch.rand(ids.shape, generator=generator) < mask_probability
        is_target[:, 1] = True
    labels = torch.where(is_target, ids, IGNORED)
    return {"input_ids": ids, "labels": labels, "position_ids": positions, "attention_mask": mask}
