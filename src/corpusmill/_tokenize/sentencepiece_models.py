"""Making a `tokenizers.Tokenizer` that gives the ids of a SentencePiece model."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from corpusmill._base.errors import require

_SPACE = "▁"
_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_TEST_TEXTS = ("The class is not called.", " Two  spaces,\na line and 1984. ", "Işık, ﬁn, 中文 😀")


def from_sentencepiece(data: bytes) -> Any:
    """Raise a ValueError if the result differs from that of `sentencepiece` on a few texts."""
    library = require("sentencepiece", "formats", "A SentencePiece model")
    schema = require("sentencepiece.sentencepiece_model_pb2", "formats", "A SentencePiece model")
    proto = schema.ModelProto.FromString(data)
    tokenizer = Tokenizer(_model(proto))
    tokenizer.normalizer = _normalizer(proto.normalizer_spec)
    # No piece then has a space after a letter, so a text can be cut there.
    if proto.trainer_spec.split_by_whitespace and proto.trainer_spec.model_type == _UNIGRAM:
        is_one_a_word = not any(_SPACE in piece.piece[1:] for piece in proto.pieces)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "never", split=is_one_a_word)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    special = [piece.piece for piece in proto.pieces if piece.type in (_UNKNOWN, _CONTROL)]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])

    original = library.SentencePieceProcessor(model_proto=data)
    for text in _TEST_TEXTS:
        if tokenizer.encode(text).ids != original.encode(text):
            raise ValueError(f"converted, this SentencePiece model gives other ids for {text!r}")
    return tokenizer


def _model(proto: Any) -> Any:
    settings = proto.trainer_spec
    if settings.model_type == _UNIGRAM:
        scores = [(piece.piece, piece.score) for piece in proto.pieces]
        return models.Unigram(scores, settings.unk_id, settings.byte_fallback)
    if settings.model_type != _BPE:
        raise ValueError("only SentencePiece's Unigram and BPE are read")
    # SentencePiece joins any two neighbours that give a piece, the piece with the best score first.
    ids = {piece.piece: id for id, piece in enumerate(proto.pieces)}
    joinable = [piece for piece in proto.pieces if piece.type in (_NORMAL, _USER_DEFINED)]
    merges = [
        (piece.piece[:cut], piece.piece[cut:])
        for piece in sorted(joinable, key=lambda piece: -piece.score)
        for cut in range(1, len(piece.piece))
        if piece.piece[:cut] in ids and piece.piece[cut:] in ids
    ]
    unknown = proto.pieces[settings.unk_id].piece
    return models.BPE(
        ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=settings.byte_fallback
    )


def _normalizer(settings: Any) -> Any:
    steps: list[Any] = []
    if settings.precompiled_charsmap:
        steps.append(normalizers.Precompiled(settings.precompiled_charsmap))
    if settings.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if settings.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
