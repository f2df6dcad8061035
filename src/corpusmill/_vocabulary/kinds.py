"""The three kinds of tokenizer: how each is put together, and trained so that it is repeatable."""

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

# In these languages the lower case of I is ı, and that of İ is i.
_HAS_DOTLESS_I = re.compile(r"(tr|tur|turkish|türkçe|az|aze|azerbaijani|crh|gag)([-_.].*)?", re.I)
_MAX_TOKEN_LENGTH = 32  # It counts characters. Byte-level BPE allows twice as many bytes.


class SpecialTokens(NamedTuple):
    """The special tokens by role, in the order of their ids.

    The pad id is low because RoBERTa counts positions from it.
    """

    cls: str
    pad: str
    sep: str
    unk: str
    mask: str


class Training(NamedTuple):
    """What a trainer is given."""

    vocab_size: int
    added_tokens: tuple[str, ...]
    texts: Iterable[str]
    characters: Counter[str]  # These are counted over the distinct words of the texts.


def special_tokens_of(kind: Kind) -> SpecialTokens:
    if kind == "wordpiece":
        return SpecialTokens("[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]")
    return SpecialTokens("<s>", "<pad>", "</s>", "<unk>", "<mask>")


def min_vocab_size(kind: Kind, added_tokens: int) -> int:
    """Byte-level BPE needs a token for each byte, and the others need a few characters."""
    return len(SpecialTokens._fields) + added_tokens + (256 if kind == "bpe" else 8)


def train(kind: Kind, settings: VocabularySettings, training: Training) -> Tokenizer:
    special = special_tokens_of(kind)
    reserved = list(dict.fromkeys([*special, *training.added_tokens]))  # They get the first ids.
    tokenizer = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if normalizer := _normalizer(kind, settings):
        tokenizer.normalizer = normalizer
    trainer = {"bpe": _train_bpe, "wordpiece": _train_wordpiece, "unigram": _train_unigram}[kind]
    try:
        tokenizer = trainer(tokenizer, reserved, training)
    except Exception as error:
        if type(error) is not Exception:  # The library raises the base class itself.
            raise
        raise CorpusmillError(
            f"The tokenizer could not be trained ({first_line(error)}). Raise --vocab-size."
        ) from None
    if kind == "bpe" and settings.prefix_space:
        # ByteLevel's own option would also put a space after each special token, as after a mask.
        space = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([space, tokenizer.pre_tokenizer])
    # Where a word's token holds the space before it, the mask that replaces the word does too.
    takes_space = {special.mask} if kind != "wordpiece" else set()
    tokenizer.add_special_tokens(
        [AddedToken(t, special=True, normalized=False, lstrip=t in takes_space) for t in reserved]
    )
    single = f"{special.cls} $A {special.sep}"
    second = f"$B:1 {special.sep}:1" if kind == "wordpiece" else f"{special.sep} $B {special.sep}"
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single,
        pair=f"{single} {second}",
        special_tokens=[(token, reserved.index(token)) for token in (special.cls, special.sep)],
    )
    return tokenizer


def _normalizer(kind: Kind, settings: VocabularySettings) -> Any:
    """Byte-level BPE gets none unless it lower-cases, so that it can give back any text exactly."""
    steps: list[Any] = [normalizers.NFC()] if kind != "bpe" or settings.lowercase else []
    if settings.lowercase and _HAS_DOTLESS_I.fullmatch(settings.language or ""):
        steps += [normalizers.Replace("I", "ı"), normalizers.Replace("İ", "i")]
    if kind == "wordpiece":
        steps.append(normalizers.BertNormalizer(strip_accents=False, lowercase=settings.lowercase))
    elif settings.lowercase:
        steps.append(normalizers.Lowercase())
    return normalizers.Sequence(steps) if steps else None


def _train_bpe(tokenizer: Tokenizer, reserved: list[str], training: Training) -> Tokenizer:
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=training.vocab_size,
        special_tokens=reserved,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        min_frequency=2,
        max_token_length=2 * _MAX_TOKEN_LENGTH,
        show_progress=False,
    )
    tokenizer.train_from_iterator(training.texts, trainer)
    return tokenizer


def _train_wordpiece(tokenizer: Tokenizer, reserved: list[str], training: Training) -> Tokenizer:
    """Learn the vocabulary by BPE, as the library's own WordPiece trainer does."""
    tokenizer.pre_tokenizer = splitter = pre_tokenizers.BertPreTokenizer()
    normalize = tokenizer.normalizer.normalize_str
    counts: Counter[str] = Counter()
    for character, count in training.characters.items():
        counts.update(dict.fromkeys(normalize(character).replace(" ", ""), count))
    # A character may take two tokens, "a" and "##a", so this leaves a third for longer ones.
    alphabet = _by_frequency(counts)[: (training.vocab_size - len(reserved)) // 3]
    # The library numbers its "##" tokens in the order of a hash map and breaks ties by number,
    # so two trainings would differ. Handing them over in order makes it repeatable.
    continuing = [c for c in alphabet if len(splitter.pre_tokenize_str(normalize(f"a{c}"))) == 1]
    trainer = trainers.BpeTrainer(
        vocab_size=training.vocab_size,
        special_tokens=reserved + [f"##{character}" for character in sorted(continuing)],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        continuing_subword_prefix="##",
        min_frequency=2,
        max_token_length=_MAX_TOKEN_LENGTH,
        show_progress=False,
    )
    tokenizer.train_from_iterator(training.texts, trainer)
    vocab = tokenizer.get_vocab(with_added_tokens=False)
    return _with_model(tokenizer, models.WordPiece(vocab, unk_token="[UNK]"), decoders.WordPiece())


def _train_unigram(tokenizer: Tokenizer, reserved: list[str], training: Training) -> Tokenizer:
    steps = [pre_tokenizers.Metaspace(), pre_tokenizers.Split("\n", "isolated")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    texts = training.texts
    # The trainer must keep every character that it meets, so the rarest are hidden from it.
    if rare := _by_frequency(training.characters)[(training.vocab_size - len(reserved)) // 2 :]:
        to_spaces = dict.fromkeys(map(ord, rare), " ")
        texts = (text.translate(to_spaces) for text in texts)
    trainer = trainers.UnigramTrainer(
        vocab_size=training.vocab_size,
        special_tokens=reserved,
        unk_token="<unk>",
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    vocab = _repeatable_scores(json.loads(tokenizer.to_str())["model"]["vocab"], reserved)
    model = models.Unigram(vocab, reserved.index("<unk>"))
    return _with_model(tokenizer, model, decoders.Metaspace())


def _repeatable_scores(
    vocab: list[tuple[str, float]], reserved: list[str]
) -> list[tuple[str, float]]:
    """Remove the noise that comes of the trainer's summing in the order of a hash map.

    It is in the last digits of every score, and in the whole scores of the rarest characters. So
    scores are rounded, those characters all get the same one, and ties are sorted by token.
    """
    floor = min((score for token, score in vocab if len(token) > 1), default=0.0) + 1
    learnt = [
        (token, round(score if len(token) > 1 or score > floor else floor, 4))
        for token, score in vocab[len(reserved) :]
    ]
    learnt.sort(key=lambda entry: (-entry[1], entry[0]))
    return [(token, 0.0) for token in reserved] + learnt


def _by_frequency(counts: Counter[str]) -> list[str]:
    """List the commonest first. Unlike `most_common`, this breaks ties the same way every time."""
    return sorted(counts, key=lambda character: (-counts[character], character))


def _with_model(trained: Tokenizer, model: Any, decoder: Any) -> Tokenizer:
    """Return a tokenizer that splits text as the trained one does, and has no added tokens."""
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = trained.normalizer, trained.pre_tokenizer
    tokenizer.decoder = decoder
    return tokenizer
