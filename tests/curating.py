"""Helpers for the tests of `curate`."""

import json
import random
from pathlib import Path

from support import prepare, prose, write_jsonl

import corpusmill

TURKISH = (
    "Bu sabah İstanbul'da hava çok güzeldi ve çocuklar ile birlikte ılık rüzgârın estiği sahilde "
    "uzun bir yürüyüş yaptık. Daha sonra küçük bir lokantaya girip çorba içtik, balıkçıların "
    "ağlarını nasıl onardığını izledik. Öğleden sonra ışık azalınca vapura binerek karşı yakaya "
    "geçtik. Akşam olduğunda herkes yorgundu, ama ertesi gün için yeni planlar yapmaktan da geri "
    "kalmadık. Şehrin eski sokakları her zaman olduğu gibi kalabalık ve gürültülüydü."
)
CHINESE = (
    "今天早上天气很好，我们和孩子一起在海边走了很久。后来我们走进一家小饭馆喝汤，看渔民修补渔网。"
)


def paragraphs(count, words=120, seed=0):
    """Unrelated English texts, of sentences that Python's documentation has once."""
    found = dict.fromkeys(" ".join(prose()).replace("\n", " ").split(". "))
    plain = [text for text in found if text.replace(" ", "").replace(",", "").isalpha()]
    vocabulary, rng = " ".join(plain).replace(",", "").lower().split(), random.Random(seed)
    return [
        " ".join(
            " ".join(rng.choices(vocabulary, k=15)).capitalize() + "." for _ in range(words // 15)
        )
        for _ in range(count)
    ]


def corpus_of(texts, tokenizer, out="corpus", **options):
    return prepare(write_jsonl(f"{out}.jsonl", texts), tokenizer, out, **options)


def curate(corpus="corpus", out="kept", **options):
    return corpusmill.curate(corpus, out, **{"workers": 1, "quiet": True} | options)


def dropped(folder="kept"):
    lines = Path(folder, "dropped.jsonl").read_text().splitlines()
    return {entry["document"]: entry for entry in map(json.loads, lines)}


def reasons(folder="kept"):
    return {number: entry["reason"] for number, entry in dropped(folder).items()}


def mixed_texts():
    """Something for every choice to drop, among 150 good documents."""
    good = paragraphs(150)
    texts = [*good, *(text + " Copied." for text in good[:30]), *paragraphs(10, 15, seed=1)]
    texts += [f"{number} {TURKISH}" for number in range(5)]
    random.Random(0).shuffle(texts)
    return texts


def all_choices():
    write_jsonl("good.jsonl", paragraphs(20, seed=2))
    write_jsonl("test.jsonl", [text[200:400] for text in paragraphs(150)[40:45]])
    files = {"like": "good.jsonl", "keep": "60%", "exclude": "test.jsonl"}
    return {"near_duplicates": True, "language": "en", "threshold": "min-words=50"} | files


def as_flags(options):
    pairs = ((f"--{name.replace('_', '-')}", value) for name, value in options.items())
    return [word for pair in pairs for word in pair if word is not True]
