"""The search gives what a plain search of the files gives, or says what the tokenizer has lost."""

import functools
import random
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import prepare, reference, write_jsonl
from training import train

import corpusmill
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._tokenize.tokenizer import load_tokenizer
from corpusmill._train.step import Trainer
from corpusmill._view.phrases import Phrases
from corpusmill._view.run import RunView
from corpusmill._view.server import Query

ACCENTED = "ve diğer veya daha ya da yada ışık İstanbul çözüm cozum Straße Maßstab οδός Ελλάδα ёлка"
OTHERS = "слово العربية हिन्दी 한국어 中文 中 文 🙂 ﬁle file office 42 Türkiye'nin Türkiye’nin a-b"
UNKNOWN = ["☃", "diğ☃r", "‹ve›"]  # No tokenizer is trained on these.
QUOTES = "\"'«»„“”‘’‹›"
FRAMES = ["{}"] * 12 + ["{},", "{} ,", "{}.", "«{}»", "„{}“", '"{}"', "‘{}’"]
SPACES = [" "] * 12 + ["\n"] * 3 + ["  ", "\n\n", " \n ", "\u00a0"]
SEQ_LEN = 24
# The first run makes over two passes, the second less than one, and the third cuts documents.
RUNS = {
    "bpe": {"packing": "concat", "epochs": 2.3},
    "wordpiece": {"packing": "best-fit", "epochs": 0.6},
    "unigram": {"packing": "best-fit", "epochs": 1.2, "too_long": "cut"},
}


def draw_text(rng, size, unknown=()):
    def word():
        if rng.random() < 0.4:
            return rng.choice([*OTHERS.split() * 3, *unknown])
        spell = rng.choice([str] * 5 + [str.upper, str.title, decomposed])
        return spell(rng.choice(ACCENTED.split()))

    return "".join(rng.choice(FRAMES).format(word()) + rng.choice(SPACES) for _ in range(size))


def decomposed(text):
    return unicodedata.normalize("NFD", text)


def stands_alone(letter):
    """WordPiece makes a word of each of these, with or without a space beside it."""
    return unicodedata.category(letter[0])[0] == "P" or letter in "中文"


def letters_of(text, keeps_spaces):
    """Split a text into letters with their accents, each as it is compared and with its span."""
    letters = []
    for found in re.finditer(r"\s+|.[\u0300-\u036f]*", text):
        letter = decomposed(found[0]).casefold()
        alike = " " if letter.isspace() else "'" if letter in QUOTES else letter
        # ß is two letters with one span.
        for each in re.findall(r".[\u0300-\u036f]*", alike):
            letters.append(("i" if each in ("ı", "i\u0307") else each, *found.span()))
    beside = ["a", *(letter for letter, _, _ in letters), "a"]
    return [
        letter
        for letter, left, right in zip(letters, beside, beside[2:], strict=False)
        if keeps_spaces or letter[0] != " " or not (stands_alone(left) or stands_alone(right))
    ]


def plain_search(phrase, text, keeps_spaces):
    """Yield the start and the stop of each match among the text's characters."""
    wanted = "".join(letter for letter, _, _ in letters_of(phrase, keeps_spaces))
    letters = letters_of(text, keeps_spaces)
    last_start = None
    for first, (_, start, _) in enumerate(letters):
        said = ""
        for letter, _, stop in letters[first:]:
            said += letter
            if said == wanted and start != last_start:
                yield (last_start := start), stop
            if not wanted.startswith(said):
                break


class Document(NamedTuple):
    file: str
    line: int
    text: str


def write_documents(rng):
    """Write a text file of many documents, and a file of JSON lines."""
    texts = [draw_text(rng, rng.randint(1, 30), UNKNOWN).strip() for _ in range(40)]
    documents, content = [], "\n"
    for text in texts[:25]:
        documents.append(Document("a.txt", content.count("\n") + 1, text))
        content += f"{text}\n###\n\n"
    Path("a.txt").write_text(content, "utf-8")
    write_jsonl("b.jsonl", texts[25:])
    return documents + [Document("b.jsonl", n, text) for n, text in enumerate(texts[25:], start=1)]


class Truth:
    """Knows the files, and the rows that a real run has trained on."""

    def __init__(self, kind, patch):
        rng, self.keeps_spaces = random.Random(kind), kind != "wordpiece"
        write_jsonl("known.jsonl", [draw_text(rng, 40) for _ in range(60)])
        corpusmill.train_tokenizer("known.jsonl", kind, kind=kind, vocab_size=400, quiet=True)
        self.documents = write_documents(rng)
        corpus = prepare(["a.txt", "b.jsonl"], kind, separator="###")
        tokenizer = reference(corpus.tokenizer_path)
        self.unknown = tokenizer.token_to_id("[UNK]" if kind == "wordpiece" else "<unk>")
        self.encoded = [tokenizer.encode(d.text, add_special_tokens=False) for d in self.documents]
        assert [ids.tolist() for ids in corpus] == [encoded.ids for encoded in self.encoded]
        self.starts = np.cumsum([0, *map(len, self.encoded)]).tolist()

        self.steps, step = defaultdict(list), Trainer.step

        def noting(trainer, batch, number, *rest):
            for row, ids in enumerate(batch["input_ids"].tolist()):
                self.steps[tuple(ids)].append((number, row))
            return step(trainer, batch, number, *rest)

        patch.setattr(Trainer, "step", noting)
        train(
            corpus.path, "llama", seq_len=SEQ_LEN, batch_size=8, validation_fraction=0, **RUNS[kind]
        )
        self.view = RunView(Path("run").absolute(), ())
        rows = self.view.rows.chosen(Query()).rows_for(Query())
        self.rows = [rows.pack(number)[0] for number in range(len(rows))]
        self.row_of = {int(place): n for n, row in enumerate(self.rows) for place in row.places}

    def matches(self, phrase, number):
        """List a document's matches, each with its line, its tokens' places, and if any is lost."""
        document, encoded, found = self.documents[number], self.encoded[number], []
        for start, stop in plain_search(phrase, document.text, self.keeps_spaces):
            tokens = [n for n, (a, b) in enumerate(encoded.offsets) if a < stop and start < b]
            # Unigram puts a space before a text, and gives that the first letter's offsets.
            tokens = tokens[encoded.tokens[tokens[0]] == "▁" :]
            line = document.line + document.text.count("\n", 0, start) * (document.file == "a.txt")
            is_lost = any(encoded.ids[token] == self.unknown for token in tokens)
            found.append((line, [self.starts[number] + token for token in tokens], is_lost))
        return found

    def search(self, phrase):
        results, notes, found = {}, "", {"next": 0, "of": 1}
        while found["next"] < found["of"]:
            found = self.view.search(Query({"text": phrase, "from": str(found["next"])}))
            results |= {hit["item"]: hit for hit in found["hits"]}
            notes += " ".join(found["notes"])
        return results, notes

    def check(self, hit, matches):
        document = self.documents[hit["item"]]
        rows = {self.row_of[p] for _, places, _ in matches for p in places if p in self.row_of}

        def merit(match):
            in_rows = [place in self.row_of for place in match[1]]
            return any(in_rows), all(in_rows)

        line, places, _ = max(matches, key=merit)
        source = f"line {line}"
        if document.file == "a.txt" and not self.keeps_spaces:
            source = f"the document from line {document.line}"
        assert hit["source"].endswith(f"{document.file}, {source}")
        assert (hit["matches"], hit.get("rows", 0)) == (len(matches), len(rows))

        targets = [hit["target"], *hit["others"]] if rows else []
        assert len({target["row"] for target in targets} & rows) == min(len(rows), 10)
        matched = {place for _, places, _ in matches for place in places}
        marked = [self.rows[t["row"]].places[t["token"] : t["until"] + 1].tolist() for t in targets]
        assert all(some and matched.issuperset(some) for some in marked)
        if rows:
            row = targets[0]["row"]
            assert marked[0] == [place for place in places if self.row_of.get(place) == row]

        steps = sorted(step for row in rows for step in self.steps[tuple(self.rows[row].ids)])
        assert [(batch["step"], batch["row"]) for batch in hit["batches"]] == steps[:10]


@pytest.fixture(scope="module", params=RUNS)
def truth(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("truth"))
        return Truth(request.param, patch)


def draw_phrase(rng, documents):
    """Take some letters of a document, and type them as a user might, or with a mistake."""
    text = rng.choice(documents).text
    letters = re.findall(r"\s+|.[\u0300-\u036f]*", text)
    start = rng.randrange(len(letters))
    phrase = "".join(letters[start : start + rng.choice([2, 4, 7, 12, 30])]).strip() or "ve"
    changes = [str, str, str.upper, str.lower, decomposed, lambda x: re.sub(r"\s", "", x)]
    changes += [
        lambda x: re.sub(f"[{QUOTES}]", rng.choice(QUOTES), x),
        lambda x: " ".join(x.split()),
    ]
    return rng.choice(changes)(phrase)


@pytest.mark.medium
@settings(max_examples=120)
@given(phrase=st.integers(0, 1 << 32))
@example("stras")
@example("se")
@example("n")  # It is in the name of the unknown token.
@example("İstanbul".lower())
@example("FILE")  # A ligature stands for its first two letters, of which one may be unknown.
def test_the_same_documents_lines_rows_and_steps_as_a_plain_search(truth, phrase):
    if isinstance(phrase, int):
        phrase = draw_phrase(random.Random(phrase), truth.documents)
    results, notes = truth.search(phrase)
    is_loose = "so any such token matches" in notes
    if not truth.keeps_spaces and len(phrase) > 1 and any(map(stands_alone, phrase)):
        assert "whether there was a space" in notes
    for number in range(len(truth.documents)):
        matches, hit = truth.matches(phrase, number), results.get(number)
        kept = [match for match in matches if not match[2]]
        if kept != matches:
            assert "what it said is lost" in notes
        if is_loose and hit and hit["matches"] > len(kept):
            assert kept or not hit["is_certain"]
        elif kept:
            assert hit, phrase
            truth.check(hit, kept)
        else:
            assert not hit, phrase


@settings(max_examples=300)
@given(*[st.text("sSßẞſfFﬀﬁﬃﬆtİıσςΣKk", min_size=1, max_size=size) for size in (4, 9)])
def test_case_is_folded_in_full(bpe, phrase, text):
    pattern, ending, _ = Phrases(texts_of_tokens(bpe)).phrase(phrase)
    data = text.encode().lower()
    starts = {len(text[:start].encode()) for start, _ in plain_search(phrase, text, True)}
    assert {at for at in range(len(data)) if pattern.match(data, at)} >= starts
    assert bool(pattern.search(data) and ending.search(data)) == bool(starts)


@functools.cache
def texts_of_tokens(folder):
    return TokenTexts(load_tokenizer(str(folder)))
