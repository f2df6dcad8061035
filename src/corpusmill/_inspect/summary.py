"""The figures of a corpus and the warnings about its rows, which `show` and the viewer share."""

import re
from typing import Any, NamedTuple

import numpy as np

from corpusmill._base.arrays import Ints
from corpusmill._base.units import plural
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.filters import NoTarget
from corpusmill._rows.source import RowSource
from corpusmill._store.documents import Documents
from corpusmill._store.selected import SelectedDocuments
from corpusmill._store.table import Bools
from corpusmill._store.token_statistics import unknown_share

# A warning is given above these shares of unknown tokens and of padding.
MANY_UNKNOWN = 0.01
MUCH_PADDING = 0.3
# On prose in any script, a vocabulary that fits gives 3.5 to 5 bytes a token.
_FEW_BYTES_PER_TOKEN = 2.5
_MIN_TOKENS_TO_JUDGE_FIT = 500
# A tokenizer that drops spaces puts its own between all words and signs.
_MARKUP = re.compile(
    r"< ?/? ?(?:a|p|b|i|div|span|li|ul|t[dr]|br|img|h[1-6]|script|link|meta|ref|doc)\b[^<>]{0,300}>"
    r"|\{ ?\{[^{}]{0,300}\} ?\}|\[ ?\[[^][]{0,100}\] ?\]|& ?(?:nbsp|amp|quot|[lg]t) ?;"
)
_MUCH_MARKUP, _DECODED_TOKENS = 0.1, 500
_MAX_SAMPLED_ROWS = 200
_SAMPLED_TOKENS = 200_000


def corpus_facts(documents: Documents) -> dict[str, Any]:
    """Return the figures that do not depend on a layout."""
    holds, skipped = documents.holds, documents.manifest.counted("skipped")
    facts: dict[str, Any] = {}
    if isinstance(documents, SelectedDocuments):
        curation = documents.selection.curation
        facts = {"curation": curation.choices, "dropped": curation.dropped}
    manifest = documents.manifest
    if manifest.share < 1:
        facts["sample"] = {"share": manifest.share, "unsampled": manifest.unsampled}
    return facts | {
        "corpus": str(documents.folder.path),
        "fingerprint": documents.fingerprint,
        "tokenizer": documents.tokenizer.name,
        "vocab_size": documents.tokenizer.vocab_size,
        "records": documents.manifest.documents + sum(skipped.values()),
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


def _bytes_per_token(documents: Documents) -> float | None:
    text_bytes = documents.text_bytes
    text_tokens = documents.tokens - documents.holds["markers"]
    return round(text_bytes / text_tokens, 2) if text_bytes and text_tokens else None


def warnings_for(rows: RowDataset) -> dict[str, str]:
    """Return the text of each warning under a short name."""
    return _token_warnings(rows) | _tokenizer_warnings(rows.documents) | _account_warnings(rows)


class _SampledPiece(NamedTuple):
    ids: Ints
    is_trained: Bools
    is_stored: Bools


def _sample_pieces(source: RowSource) -> list[_SampledPiece]:
    """Read the pieces of up to 200 rows that are evenly spread over the corpus."""
    count = min(len(source), _MAX_SAMPLED_ROWS, max(8, _SAMPLED_TOKENS // source.layout.seq_len))
    pieces = []
    for number in range(count):
        row = source.pack(number * len(source) // count, 0)
        is_trained, is_stored = row.weights != 0, row.places >= 0
        for placement in row.pieces:
            part = slice(placement.start, placement.stop)
            pieces.append(_SampledPiece(row.ids[part], is_trained[part], is_stored[part]))
    return pieces


def _token_warnings(rows: RowDataset) -> dict[str, str]:
    """Warn of what only the ids can show. These warnings are based on samples."""
    info, pieces = rows.documents.tokenizer, _sample_pieces(rows.source)
    warnings = {}

    bos = info.prefix[0] if info.prefix else info.roles.get("bos", -1)
    doubled = sum(piece.ids[:2].tolist() == [bos, bos] for piece in pieces)
    if doubled:
        warnings["doubled-bos"] = (
            f"{doubled:,} of {len(pieces):,} sampled documents begin with two BOS tokens. "
            "Take one out of the template or the text."
        )

    if rows.documents.holds["chats"] and rows.masker is None:
        ended = sum(np.isin(piece.ids[piece.is_trained], info.special).any() for piece in pieces)
        # Heavy truncation takes the closing tokens too, and has a warning of its own.
        if ended * 2 < len(pieces) and not rows.source.plan.account.is_heavy_loss():
            warnings["no-eos"] = (
                "No special token ends the answers, so the model will not learn where to stop. "
                "End each with {{ eos_token }} in the template, or --add-token its closing marker."
            )

    if (share := unknown_share(rows.documents)) > MANY_UNKNOWN:
        warnings["unknown-tokens"] = (
            f"{share:.1%} of the tokens are the unknown token, and their text is lost. "
            "Use a tokenizer for this language, or train one with `corpusmill tokenizer`."
        )

    text = _text_of(rows.documents, [piece.ids[piece.is_stored] for piece in pieces])
    share = sum(map(len, _MARKUP.findall(text))) / max(len(text), 1)
    if share > _MUCH_MARKUP:
        warnings["markup"] = (
            f"{share:.0%} of the sampled text is tags or wiki markup. Unless the model is to write "
            "those, give `prepare` the pages or the dump themselves, and it takes out their text."
        )
    return warnings


def _text_of(documents: Documents, pieces: list[Ints]) -> str:
    """Decode the start of each piece, without its special tokens."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_buffer(documents.load_tokenizer().json)
    return "\n".join(
        tokenizer.decode(ids[:_DECODED_TOKENS].tolist()) for ids in pieces[:_DECODED_TOKENS]
    )


def _tokenizer_warnings(documents: Documents) -> dict[str, str]:
    """Warn of a tokenizer that does not fit the text."""
    bytes_per_token = _bytes_per_token(documents)
    if not bytes_per_token or documents.tokens < _MIN_TOKENS_TO_JUDGE_FIT:
        return {}
    if bytes_per_token >= _FEW_BYTES_PER_TOKEN:
        return {}
    return {
        "poor-fit": f"A token holds only {bytes_per_token:.1f} bytes, where a tokenizer that fits "
        "the language gives about 4. Rows hold less text and training takes longer. "
        "`corpusmill tokenizer` trains one on this text."
    }


def _account_warnings(rows: RowDataset) -> dict[str, str]:
    """Warn of what the layout leaves out or wastes."""
    account, settings = rows.source.plan.account, rows.settings
    warnings = {}

    without_target = account.left_out.get(NoTarget.reason.name)
    if without_target:
        warnings["no-target"] = (
            f"{plural(without_target.items, 'document')} with nothing to train on, left out. "
            "Check the roles, or --train-on."
        )

    dropped_rows = account.left_out.get("row-without-target")
    if dropped_rows and dropped_rows.items > account.rows / 100:
        warnings["rows-without-target"] = (
            f"{plural(dropped_rows.items, 'row')} with nothing to train on, left out. "
            "--packing best-fit keeps a prompt with its answer."
        )
    elif account.rows_without_target > account.rows / 100:
        warnings["rows-without-target"] = (
            f"{plural(account.rows_without_target, 'row')} with nothing to predict, such as a "
            "lone EOS. `train` and `export` leave those out."
        )

    if account.is_heavy_loss():
        warnings["cutting"] = (
            f"{account.lost_to_length() / account.stored:.0%} of the tokens are cut or dropped to "
            f"fit rows of {settings.seq_len:,}. Raise --seq-len, or choose a --cut-field."
        )

    if padding := padding_warning(rows):
        warnings["padding"] = padding
    return warnings


def padding_warning(rows: RowDataset, can_pack: bool = True) -> str | None:
    """`can_pack` is false for a model whose packed documents would attend to one another."""
    account, settings = rows.source.plan.account, rows.settings
    if account.rows <= 4:  # The last row's padding alone could raise the warning.
        return None
    padding = 1 - account.filled / (account.rows * settings.seq_len)
    if padding <= MUCH_PADDING:
        return None
    may_pack = can_pack and settings.packing == "none" and not rows.documents.holds["pairs"]
    advice = "Use --packing best-fit, or lower --seq-len" if may_pack else "Lower --seq-len"
    return f"{padding:.0%} of all positions are padding. {advice}."
