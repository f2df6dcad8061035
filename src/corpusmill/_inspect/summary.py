"""A corpus under a layout in figures, and what in them deserves a warning."""

from typing import Any

import numpy as np

from corpusmill._base.units import plural
from corpusmill._rows.dataset import RowDataset
from corpusmill._store.documents import Documents

_SAMPLED_ROWS, _SAMPLED_TOKENS = 200, 200_000
MANY_UNKNOWN, MUCH_PADDING = 0.01, 0.3
_FEW_BYTES = 2.5  # a token, on prose; a fitting vocabulary gives 3.5 to 5 in any script
_ENOUGH_TOKENS = 500  # to judge a share by


def corpus_facts(documents: Documents) -> dict[str, Any]:
    manifest, holds = documents.manifest, documents.holds
    skipped = manifest.counted("skipped")
    return {
        "corpus": str(documents.folder.path),
        "fingerprint": documents.fingerprint,
        "tokenizer": documents.tokenizer.name,
        "vocab_size": documents.tokenizer.vocab_size,
        "records": len(documents) + sum(skipped.values()),
        "skipped": skipped,
        "documents": len(documents),
        "tokens": documents.tokens,
        "trained_tokens": documents.tokens - holds["untrained_tokens"],
        "bytes_per_token": _bytes_per_token(documents),
        "fields": sorted(documents.names.values()),
        "chats": holds["chats"],
        "pairs": holds["pairs"],
        "images": holds["images"],
    }


def warnings_for(rows: RowDataset) -> dict[str, str]:
    """By a short name. Those that need ids go by a sample from all over the corpus."""
    documents, account, settings = rows.documents, rows.source.plan.account, rows.settings
    found = _sampled(rows)
    lacking = account.left_out.get("no-target")
    if lacking:
        found["no-target"] = (
            f"{plural(lacking.items, 'document')} with nothing to train on, left out. "
            "Check the roles, or --train-on."
        )
    dropped = account.left_out.get("row-without-target")
    if dropped and dropped.items > account.rows / 100:
        found["rows-without-target"] = (
            f"{plural(dropped.items, 'row')} with nothing to train on, left out. "
            "--packing best-fit keeps a prompt with its answer."
        )
    elif account.rows_without_target > account.rows / 100:
        found["rows-without-target"] = (
            f"{plural(account.rows_without_target, 'row')} with nothing to predict, such as a "
            "lone EOS. `train` and `export` leave those out."
        )
    if account.is_heavy_loss():
        found["cutting"] = (
            f"{account.lost_to_length() / account.stored:.0%} of the tokens are cut or dropped to "
            f"fit rows of {settings.seq_len:,}. Raise --seq-len, or choose a --cut-field."
        )
    positions = account.rows * settings.seq_len
    if account.rows > 4 and (padding := 1 - account.filled / positions) > MUCH_PADDING:
        may_pack = settings.packing == "none" and not documents.holds["pairs"]
        step = "Use --packing best-fit, or lower --seq-len" if may_pack else "Lower --seq-len"
        found["padding"] = f"{padding:.0%} of all positions are padding. {step}."
    return found


def _sampled(rows: RowDataset) -> dict[str, str]:
    sheet, info = rows.source, rows.documents.tokenizer
    count = min(len(sheet), _SAMPLED_ROWS, max(8, _SAMPLED_TOKENS // sheet.layout.seq_len))
    laid = [sheet.pack(n * len(sheet) // count, 0) for n in range(count)]
    pieces = [
        (row.ids[a:b], row.weights[a:b], row.places[a:b])
        for row in laid
        for _, a, b, _ in row.pieces
    ]
    found = {}
    bos = info.prefix[0] if info.prefix else info.roles.get("bos", -1)
    if doubled := sum(ids[:2].tolist() == [bos, bos] for ids, _, _ in pieces):
        found["doubled-bos"] = (
            f"{doubled:,} of {len(pieces):,} sampled documents begin with two BOS tokens. "
            "Take one out of the template or the text."
        )
    if rows.documents.holds["chats"] and rows.masker is None:
        ends = sum(np.isin(ids[weights != 0], info.special).any() for ids, weights, _ in pieces)
        if ends * 2 < len(pieces) and not sheet.plan.account.is_heavy_loss():
            found["no-eos"] = (
                "No special token ends the answers, so the model will not learn where to stop. "
                "End each with {{ eos_token }} in the template, or --add-token its closing marker."
            )
    stored = np.concatenate(
        [np.empty(0, np.int64), *(ids[places >= 0] for ids, _, places in pieces)]
    )
    unknown = info.roles.get("unk")
    share = np.count_nonzero(stored == unknown) / max(len(stored), 1)
    if unknown not in (info.eos, bos) and share > MANY_UNKNOWN:
        found["unknown-tokens"] = (
            f"{share:.1%} of the tokens are the unknown token, and their text is lost. "
            "Use a tokenizer for this language, or train one with `corpusmill tokenizer`."
        )
    return found | _fit(rows.documents)


def _bytes_per_token(documents: Documents) -> float | None:
    size = sum(chunk.info.text_bytes for chunk in documents.manifest.chunks())
    tokens = documents.tokens - documents.holds["markers"]
    return round(size / tokens, 2) if size and tokens else None


def _fit(documents: Documents) -> dict[str, str]:
    density = _bytes_per_token(documents)
    if not density or documents.tokens < _ENOUGH_TOKENS or density >= _FEW_BYTES:
        return {}
    return {
        "poor-fit": f"A token holds only {density:.1f} bytes, where a tokenizer that fits "
        "the language gives about 4. Rows hold less text and training takes longer. "
        "`corpusmill tokenizer` trains one on this text."
    }
