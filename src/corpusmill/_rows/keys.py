"""The key under which a layout's plan is stored.

Version 0.1 hashed the layout's `repr`, and users' plans and exports are stored under those hashes.
So the names in these strings, and in each packer's and cutter's `key`, are frozen: they stay as
they are when a class or a field is renamed or moved. The numbers' types count too, since 0 and 0.0
are written differently.

A new field that changes the rows must be added to the key, but only when it is not at its default.
"""

from corpusmill._base.hashing import digest
from corpusmill._rows.fim import Fim
from corpusmill._rows.layout import Framing, Layout
from corpusmill._rows.selection import Selection

_PLAN_FORMAT = 2


def plan_key(layout: Layout) -> str:
    fields = [
        f"seq_len={layout.seq_len}",
        f"framing={_framing(layout.framing)}",
        f"packer=<class '{layout.packer.key}'>",
        f"gap={layout.gap}",
        f"selection={_selection(layout.selection)}",
        f"too_long='{layout.too_long}'",
        f"cutter={layout.cutter.key if layout.cutter else None}",
        f"fim={_fim(layout.fim) if layout.fim else None}",
        f"fim_seed={layout.fim_seed}",
        f"shortest_piece={layout.shortest_piece}",
        f"shortest_row={layout.shortest_row}",
        f"needs_target={layout.needs_target}",
        f"image_margin={layout.image_margin}",
        f"most_images={layout.most_images}",
    ]
    return digest(_PLAN_FORMAT, f"Layout({', '.join(fields)})")


def _framing(framing: Framing) -> str:
    head, tail = list(framing.head), list(framing.tail)
    return f"Framing(head={head}, tail={tail}, each_piece={framing.each_piece})"


def _selection(selection: Selection) -> str:
    shares = ", ".join(
        f"Share(low={share.low}, high={share.high}, seed={share.seed})"
        for share in selection.shares
    )
    if len(selection.shares) == 1:
        shares += ","  # Python writes a tuple of one item in this way.
    return (
        f"Selection(shares=({shares}), min_tokens={selection.min_tokens}, "
        f"dedupe={selection.dedupe}, needs_target={selection.needs_target})"
    )


def _fim(fim: Fim) -> str:
    return (
        f"Fim(rate={fim.rate}, spm_rate={fim.spm_rate}, "
        f"markers={tuple(fim.markers)}, added={tuple(fim.added)})"
    )
