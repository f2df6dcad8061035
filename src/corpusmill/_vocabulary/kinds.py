"""The three kinds of tokenizer: how each is put together and trained."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._vocabulary.settings import Kind, VocabularySettings

_DOTLESS_I = re.compile(r"(tr|tur|turkish|türkçe|az|aze|azerbaijani|crh|gag)([-_.].*)?", re.I)
_LONGEST_TOKEN = 32


class Specials(NamedTuple):
    """In the order of their ids. The pad id is low because RoBERTa counts positions from it."""

    opening: str
    pad: str
    closing: str
    unk: str
    mask: str


def specials_of(kind: Kind) -> Specials:
    if kind == "wordpiece":
        return Specials("[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]")
    return Specials("<s>", "<pad>", "</s>", "<unk>", "<mask>")


def least_size(kind: Kind, extra: int) -> int:
    return len(Specials._fields) + extra + (256 if kind == "bpe" else 8)


def _normalizer(kind: Kind, settings: VocabularySettings) -> Any:
    steps: list[Any] = [normalizers.NFC()] if kind != "bpe" or settings.lowercase else []
    if settings.lowercase and _DOTLESS_I.fullmatch(settings.language or ""):
        steps += [normalizers.Replace("I", "ı"), normalizers.Replace("İ", "i")]
    if kind == "wordpiece":
        steps.append(normalizers.BertNormalizer(strip_accents=False, lowercase=settings.lowercase))
    elif settings.lowercase:
        steps.append(normalizers.Lowercase())
    return normalizers.Sequence(steps) if steps else None


def train(
    kind: Kind,
    size: int,
    settings: VocabularySettings,
    extra: tuple[str, ...],
    texts: Iterable[str],
    characters: Counter[str],
) -> Tokenizer:
    """`characters` counts those of the texts' distinct words."""
    specials = specials_of(kind)
    names = list(dict.fromkeys([*specials, *extra]))
    tokenizer = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if normalizer := _normalizer(kind, settings):
        tokenizer.normalizer = normalizer
    try:
        tokenizer = _TRAIN[kind](tokenizer, size, names, texts, characters)
    except Exception as error:  # the library raises the base class
        if type(error) is not Exception:
            raise
        raise CorpusmillError(
            f"The tokenizer could not be trained ({first_line(error)}). Raise --vocab-size."
        ) from None
    # The mask takes the space before it, as the word that it stands for would.
    takes_space = {specials.mask} if kind != "wordpiece" else set()
    tokenizer.add_special_tokens(
        [AddedToken(n, special=True, normalized=False, lstrip=n in takes_space) for n in names]
    )
    opening, closing = specials.opening, specials.closing
    second = f"$B:1 {closing}:1" if kind == "wordpiece" else f"{closing} $B {closing}"
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{opening} $A {closing}",
        pair=f"{opening} $A {closing} {second}",
        special_tokens=[(name, names.index(name)) for name in (opening, closing)],
    )
    return tokenizer


def _bpe(
    tokenizer: Tokenizer, size: int, names: list[str], texts: Iterable[str], _: Counter[str]
) -> Tokenizer:
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=names,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        min_frequency=2,
        max_token_length=2 * _LONGEST_TOKEN,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _wordpiece(
    tokenizer: Tokenizer, size: int, names: list[str], texts: Iterable[str], seen: Counter[str]
) -> Tokenizer:
    tokenizer.pre_tokenizer = splitter = pre_tokenizers.BertPreTokenizer()
    normalize = tokenizer.normalizer.normalize_str
    counts: Counter[str] = Counter()
    for character, count in seen.items():
        counts.update(dict.fromkeys(normalize(character).replace(" ", ""), count))
    alphabet = sorted(counts, key=lambda c: (-counts[c], c))[: (size - len(names)) // 3]
    # The library numbers its "##" pieces in the order of a hash map and breaks ties by number,
    # so two trainings differ. Handing them over in order makes it repeatable.
    inner = [c for c in alphabet if len(splitter.pre_tokenize_str(normalize(f"a{c}"))) == 1]
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=names + [f"##{c}" for c in sorted(inner)],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        continuing_subword_prefix="##",
        min_frequency=2,
        max_token_length=_LONGEST_TOKEN,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    vocab = tokenizer.get_vocab(with_added_tokens=False)
    return _rebuilt(tokenizer, models.WordPiece(vocab, unk_token="[UNK]"), decoders.WordPiece())


def _unigram(
    tokenizer: Tokenizer, size: int, names: list[str], texts: Iterable[str], seen: Counter[str]
) -> Tokenizer:
    steps = [pre_tokenizers.Metaspace(), pre_tokenizers.Split("\n", "isolated")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    # The trainer must keep every character that it meets, so the rarest are hidden from it.
    rare = sorted(seen, key=lambda c: (-seen[c], c))[(size - len(names)) // 2 :]
    hidden = dict.fromkeys(map(ord, rare), " ")
    trainer = trainers.UnigramTrainer(
        vocab_size=size, special_tokens=names, unk_token="<unk>", show_progress=False
    )
    tokenizer.train_from_iterator((t.translate(hidden) for t in texts) if rare else texts, trainer)
    vocab = json.loads(tokenizer.to_str())["model"]["vocab"]
    # Sums in the order of a hash map leave noise in the last digits, and in the rarest characters.
    floor = min((score for piece, score in vocab if len(piece) > 1), default=0.0) + 1
    learnt = [
        (p, round(s if len(p) > 1 or s > floor else floor, 4)) for p, s in vocab[len(names) :]
    ]
    pieces = [(name, 0.0) for name in names] + sorted(learnt, key=lambda e: (-e[1], e[0]))
    return _rebuilt(tokenizer, models.Unigram(pieces, names.index("<unk>")), decoders.Metaspace())


def _rebuilt(trained: Tokenizer, model: Any, decoder: Any) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = trained.normalizer, trained.pre_tokenizer
    tokenizer.decoder = decoder
    return tokenizer


_TRAIN = {"bpe": _bpe, "wordpiece": _wordpiece, "unigram": _unigram}
