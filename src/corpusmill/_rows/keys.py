"""The key under which a layout's plan is stored.

Version 0.1 hashed the layout's `repr`, and users' plans and exports are stored under those hashes.
So the names in these strings, and in the `key` of each packer and truncator, are frozen: they stay
as they are when a class or a field is renamed or moved. The numbers' types count too, since 0 and
0.0 are written differently.

A new field of a layout must be added to the key, but only when it is not at its default. A test
fails until it is. A new filter needs no edit here.
"""

from corpusmill._base.hashing import digest
from corpusmill._rows.filters import Duplicates, TooShort
from corpusmill._rows.fim import Fim
from corpusmill._rows.layout import Framing, Layout
from corpusmill._rows.selection import Selection

_PLAN_FORMAT = 2


def plan_key(layout: Layout) -> str:
    fields = [
        f"seq_len={layout.seq_len}",
        f"framing={_framing_key(layout.framing)}",
        f"packer=<class '{layout.packer.key}'>",
        f"gap={layout.gap}",
        f"selection={_selection_key(layout.selection)}",
        f"too_long='{layout.too_long}'",
        f"cutter={layout.truncator.key if layout.truncator else None}",
        f"fim={_fim_key(layout.fim) if layout.fim else None}",
        f"fim_seed={layout.fim_seed}",
        f"shortest_piece={layout.shortest_piece}",
        f"shortest_row={layout.shortest_row}",
        f"needs_target={layout.needs_target}",
        f"image_margin={layout.image_margin}",
        f"most_images={layout.most_images}",
    ]
    return digest(_PLAN_FORMAT, f"Layout({', '.join(fields)})")


def _framing_key(framing: Framing) -> str:
    head, tail = list(framing.head), list(framing.tail)
    return f"Framing(head={head}, tail={tail}, each_piece={framing.each_piece})"


def _selection_key(selection: Selection) -> str:
    shares = ", ".join(
        f"Share(low={share.low}, high={share.high}, seed={share.seed})"
        for share in selection.shares
    )
    if len(selection.shares) == 1:
        shares += ","  # Python writes a tuple of one item in this way.
    filters = selection.filters
    min_tokens = next((rule.min_tokens for rule in filters if isinstance(rule, TooShort)), 0)
    dedupe = any(isinstance(rule, Duplicates) for rule in filters)
    text = (
        f"shares=({shares}), min_tokens={min_tokens}, "
        f"dedupe={dedupe}, needs_target={selection.needs_target}"
    )
    # Version 0.1 had only those two filters. Unless they tell all, every filter's key is added.
    keys, implied_keys = [rule.key for rule in filters], []
    if dedupe:
        implied_keys.append(Duplicates(dedupe).key)
    if min_tokens:
        implied_keys.append(TooShort(min_tokens).key)
    if keys != implied_keys:
        text += f", filters=[{', '.join(keys)}]"
    return f"Selection({text})"


def _fim_key(fim: Fim) -> str:
    return (
        f"Fim(rate={fim.rate}, spm_rate={fim.spm_rate}, "
        f"markers={tuple(fim.markers)}, added={tuple(fim.added)})"
    )
