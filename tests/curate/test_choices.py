"""What each choice of `curate` drops, and what the user is told."""

import base64
import csv
import random
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
import yaml
from curating import CHINESE, TURKISH, corpus_of, curate, dropped, paragraphs, reasons
from pyarrow import parquet
from support import prepare, refusal, refused_command, texts_of, write_jsonl

import corpusmill

GOOD = paragraphs(30)
WORDS = GOOD[0].replace(".", "").split()
OTHER_WORDS = [word for word in " ".join(GOOD).split() if word.isalpha() and len(word) > 5]


def lines(form, width=12):
    return "\n".join(form.format(" ".join(WORDS[at : at + width])) for at in range(0, 120, width))


BAD = {
    "min-words": "Too short to be of use.",
    "min-bytes-per-token": " ".join(
        base64.b64encode(random.Random(n).randbytes(6)).decode() for n in range(80)
    ),
    "max-repeated-paragraphs": "\n\n".join([GOOD[1], "Home.", "Home.", "Home."]),
    "max-repeated-lines": "\n".join([GOOD[1], "Home.", "Home.", "Home."]),
    "max-top-2-gram": " ".join(f"statement expression {word}" for word in WORDS),
    "max-repeated-5-grams": GOOD[1] + " " + GOOD[1][:600],
    "max-hashes": lines("## {}."),
    "max-bullet-lines": lines("- {}."),
    "max-ellipsis-lines": lines("{}..."),
    "min-letter-words": " ".join(f"{word} {n % 10}" for n, word in enumerate(OTHER_WORDS[:120])),
    "min-stop-words": " ".join(OTHER_WORDS[:100]) + ".",
    "min-punctuated-lines": lines("{}"),
    "max-repeated-line-characters": "\n".join([*GOOD[1:4], *[GOOD[8][:500] + "."] * 2]),
}


def test_each_rule_drops_its_kind_of_text_and_no_good_one(bpe):
    corpus_of([*BAD.values(), *GOOD], bpe)
    result = curate(rules=True)
    assert reasons() == dict(enumerate(BAD))
    assert dropped()[0]["value"] == 6
    assert result["examples"]["min-words"][0]["text"] == BAD["min-words"]


def test_the_rules_keep_a_statute_with_its_numbers_formulas_and_short_lines(bpe):
    sentences = TURKISH.split(". ")
    articles = (
        f"MADDE {n} - (Değişik: {n}/5/2004)\n\n{sentence}.\n\n"
        for n, sentence in enumerate(sentences)
    )
    corpus_of(["".join(articles)], bpe)
    assert curate(rules=True)["dropped"] == {}


def test_thresholds_can_be_set_and_alone_they_are_the_only_rules(bpe):
    corpus_of([*BAD.values(), *GOOD], bpe)
    assert "max-hashes" not in curate(rules=True, threshold="max-hashes=off")["dropped"]
    assert curate(threshold="min-words=7")["dropped"] == {"min-words": 1}
    assert curate(threshold=["min_words = 6"])["dropped"] == {}
    assert curate(threshold="max-bullet-lines=50%")["dropped"] == {"max-bullet-lines": 1}


def test_thresholds_follow_the_language_or_a_file(bpe):
    """Turkish has none of the English stop words, and Chinese has no words of three letters."""
    rng = random.Random(0)
    chinese = "".join(
        "".join(rng.sample(CHINESE[:21].replace("，", ""), 20)) + "。" for _ in range(12)
    )
    corpus_of([TURKISH, chinese, GOOD[0]], bpe)
    assert curate(rules=True, threshold="min-bytes-per-token=off")["dropped"] == {}
    config = {"dup_line_frac": 0.3, "top_n_grams": [[2, 0.2]], "dup_n_grams": [[5, 0.2]]}
    config |= {"min_avg_word_length": 0, "max_avg_word_length": 20, "stopwords": ["çok", "bir"]}
    config |= {"max_non_alpha_words_ratio": 0.7, "line_punct_thr": 0.1, "new_line_ratio": 0.3}
    Path("rules.yml").write_text(yaml.safe_dump(config))
    curate(rules_file="rules.yml", threshold="min-bytes-per-token=off")
    assert reasons() == {1: "min-stop-words", 2: "min-stop-words"}


def test_wordpiece_has_no_lines_to_judge_and_says_so(wordpiece, capsys):
    corpus_of([BAD["max-bullet-lines"], BAD["min-words"], CHINESE * 3, *GOOD], wordpiece)
    result = curate(rules=True, threshold=["max-short-lines=0.5", "min-words=off"])
    assert set(reasons()) == {1, 2}
    assert reasons()[2] == "max-unknown-tokens"
    assert "drops line breaks" in result["notes"][0]
    assert "max-short-lines has no effect" in capsys.readouterr().err


def test_language_is_judged_on_all_parts_of_a_document(bpe):
    english = " ".join(GOOD[:6])
    corpus_of(
        [TURKISH, english, f"{TURKISH} {english}", f"{english} {TURKISH * 5}", "1 2\0 3"], bpe
    )
    assert curate(language="tur_Latn")["languages"] == {"en": 2, "tr": 2, "und": 1}
    assert {n: entry["language"] for n, entry in dropped().items()} == {1: "en", 2: "en", 4: "und"}
    assert curate(language="tr", language_share=1)["documents"] == 1
    assert curate(language=["tr", "en"])["documents"] == curate(language="tr,en")["documents"] == 4


def spam(count, seed):
    rng = random.Random(seed)
    words = "buy cheap watches now best price casino bonus free the of and click here"
    return [" ".join(rng.choices(words.split(), k=100)) for _ in range(count)]


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_like_keeps_the_best_share_or_number_of_tokens(request, kind):
    corpus = corpus_of([*spam(60, 0), *GOOD], request.getfixturevalue(kind))
    Path("good.txt").write_text("\n".join(paragraphs(30, seed=5)))
    good_tokens = sum(len(corpus[n]) for n in range(60, 90))
    assert curate(like="good.txt", keep=good_tokens)["tokens"] == good_tokens
    assert reasons() == dict.fromkeys(range(60), "unlike")
    kept = curate(like="good.txt", keep="10%")["tokens"]
    assert 0 <= kept - corpus.tokens / 10 < max(map(len, corpus))


def test_a_duplicate_never_names_a_document_that_like_has_dropped(bpe):
    corpus_of([*spam(20, 0), *spam(20, 0), *GOOD, *GOOD], bpe)
    write_jsonl("good.jsonl", paragraphs(30, seed=5))
    result = curate(like="good.jsonl", keep="10%", near_duplicates=True)
    copies = [entry for entry in dropped().values() if entry["reason"] == "near-duplicate"]
    assert len(copies) == result["documents"]
    assert not any(entry["kept"] in dropped() for entry in copies)


LONG, SHORT = (
    "Şehrin eski sokakları her zaman olduğu gibi kalabalık ve gürültülüydü.",
    "Çorba içtik mi acaba?",
)


def columns(form, separator="\n"):
    sentences = (sentence.replace(".", " .").split() for sentence in (LONG, SHORT))
    blocks = ("".join(form.format(n, w) + "\n" for n, w in enumerate(s, 1)) for s in sentences)
    return separator.join(blocks)


TEST_SETS = {
    "a.txt": f"{LONG}\n{SHORT}\n",
    "a.csv": f"text,label\n{LONG},class object\n{SHORT},class object\n",
    "no-header.csv": f"{LONG};Bir iki üç dört.\n{SHORT};Bir iki üç dört.\n"
    + "Beş altı yedi.;Beş yedi altı.\n",
    "pairs.jsonl": f'{{"sentence_good": "{LONG}", "sentence_bad": "{SHORT}", "UID": "x"}}\n',
    "chat.jsonl": f'{{"messages": [{{"role": "user", "content": "{LONG}\\n{SHORT}"}}]}}\n',
    "a.conll": columns("{1} O"),
    "words.tsv": columns("{1}\tO"),
    "words.txt": columns("{1} X O"),
    "a.conllu": columns("{0}\t{1}" + "\t_" * 8),
}


@pytest.mark.parametrize("name", TEST_SETS)
def test_exclude_reads_every_form_of_test_set(bpe, name):
    planted = [LONG.upper()[:-14], LONG[:42], SHORT.lower(), SHORT[:-7], "class object"]
    corpus_of([f"{text} {words} {text}" for text, words in zip(GOOD, planted, strict=False)], bpe)
    Path("tests").mkdir()
    Path("tests", name).write_text(TEST_SETS[name])
    Path("tests/notes.pdf.bak").write_bytes(b"\xff")
    curate(exclude="tests")
    assert reasons() == {0: "test-overlap", 2: "test-overlap"}
    assert (Path(dropped()[0]["test_file"]).name, dropped()[0]["test_line"]) == (
        name,
        1 + (name == "a.csv"),
    )


def test_exclude_shows_the_first_text_as_it_was_read(bpe, capsys):
    corpus_of([f"{GOOD[0]} {SHORT}", GOOD[1]], bpe)
    Path("test.bio").write_text("".join(f"B-X {word}\n" for word in SHORT.split()))
    curate(exclude="test.bio", quiet=False)
    assert reasons() == {0: "test-overlap"}
    assert f"--exclude test.bio: the first text is read as {SHORT!r}." in capsys.readouterr().err


def test_exclude_on_very_short_texts_chinese_and_long_documents(bpe):
    long = " ".join(paragraphs(400))
    texts = ["Hello. It is so. Yes.", "And it is so good.", "Yes please", long + LONG, long]
    corpus_of([*texts, "他说" + CHINESE[:20], "他说" + CHINESE[:12]], bpe)
    Path("test.txt").write_text(f"It is so.\nYes please\n{LONG}\n{CHINESE}\n")
    result = curate(exclude="test.txt")
    assert {n: entry["test_line"] for n, entry in dropped().items()} == {0: 1, 3: 3, 5: 4}
    assert result["notes"] == ["Test sets: 1 line of under 3 words not looked for."]


def test_a_stock_line_drops_only_the_documents_that_are_little_else(bpe):
    stock, texts = "To access this command...", paragraphs(100, 45)
    corpus_of([*(f"{stock}\n{text}" for text in texts[:30]), *texts[30:], *[LONG] * 15], bpe)
    Path("test.txt").write_text(f"{stock}\n{texts[3]}\n{LONG}\n")
    result = curate(exclude="test.txt")
    assert set(dropped()) == {3, *range(100, 115)}
    assert "such as test.txt, line 1" in result["notes"][0]


def test_a_heading_is_stock_also_above_long_documents_and_in_few_of_very_many(bpe):
    stock, long = "To access this command...", " ".join(paragraphs(60, seed=1))
    Path("test.txt").write_text(f"{stock}\n{LONG}\n")
    corpus_of([*(f"{stock}\n{n} {long}" for n in range(12)), *GOOD, f"{long} {LONG} {long}"], bpe)
    curate(exclude="test.txt")
    assert list(dropped()) == [42]
    texts = paragraphs(8000, 15)
    texts[::300] = [f"{stock}\n{text}" for text in texts[::300]]
    corpus_of([*texts, f"{GOOD[0]} {LONG}"], bpe)
    curate(exclude="test.txt")
    assert list(dropped()) == [8000]


def test_a_long_record_that_many_documents_quote_has_leaked(bpe):
    (question,), texts = paragraphs(1, 15, seed=1), paragraphs(100)
    corpus_of([*(f"{text} {question}" for text in texts[:20]), *texts[20:]], bpe)
    curate(exclude=write_jsonl("test.jsonl", [question, LONG]))
    assert list(dropped()) == list(range(20))


def test_texts_that_the_tokenizer_cannot_write_are_no_copies_of_each_other(wordpiece):
    unknown = [f"{CHINESE[n : n + 20]} (see the page of 2020)" for n in range(10)]
    corpus_of([*unknown, GOOD[0], GOOD[0]], wordpiece)
    curate(near_duplicates=True)
    assert reasons() == {11: "near-duplicate"}


RECORDS = [
    {"site": "a.com", "text": "First text here.", "year": 999},
    {"site": "b.com", "text": "Second text here.", "year": 2020},
    {"site": "c=d.com", "text": "Third text here.", "year": 2024},
    {"site": "a.com", "text": "", "year": 1},
    {"site": "a.com", "text": "Fourth text here.", "year": None},
]


def save(suffix):
    path, rows = f"in.{suffix}", [list(RECORDS[0]), *(list(r.values()) for r in RECORDS)]
    if suffix == "parquet":
        parquet.write_table(pa.Table.from_pylist(RECORDS), path)
    elif suffix == "csv":
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([*rows[:-1], rows[-1][:2]])
    elif suffix == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        write_jsonl(path, RECORDS)
    return path


@pytest.mark.parametrize("shape", [{}, {"text_key": "text"}, {"template": "{text}"}])
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "xlsx"])
def test_where_compares_kept_fields(bpe, suffix, shape):
    plain = prepare(save(suffix), bpe, "plain", **shape)
    corpus = prepare(f"in.{suffix}", bpe, keep_field=["site", "Year"], **shape)
    assert corpus.fingerprint == plain.fingerprint
    for where, kept in (
        ("year >= 1000", "Second Third"),
        ("year!=2020.0", "First Third Fourth"),
        (["site=a.com", "site=c=d.com", "year<2025"], "First Third"),
        ("site>b", "Second Third"),
        ("year=", "Fourth"),
    ):
        curate(where=where)
        assert [text.split()[0] for text in texts_of(corpusmill.open("kept"))] == kept.split()


def test_a_function_sees_only_what_the_other_choices_keep(bpe):
    prepare(save("jsonl"), bpe, keep_field="site")
    seen = []

    def is_not_third(document):
        seen.append((document.index, document.line, document.fields, Path(document.file).name))
        return not document.text.startswith("Third")

    assert curate(where=[is_not_third, "site!=a.com"])["dropped"] == {"where": 2, "function": 1}
    assert seen == [(1, 2, {"site": "b.com"}, "in.jsonl"), (2, 3, {"site": "c=d.com"}, "in.jsonl")]
    assert dropped()[2]["condition"] == "is_not_third"


def test_a_function_that_drops_nothing_is_told_from_a_condition_that_does(bpe, capsys):
    prepare(save("jsonl"), bpe, keep_field="site")
    assert curate(where=["site!=a.com", lambda _: True], quiet=False)["dropped"] == {"where": 2}
    assert "\nA function in `where` drops nothing." in capsys.readouterr().out


def test_a_field_that_no_record_has_is_warned_of(bpe, capsys):
    prepare(save("csv"), bpe, keep_field="yaer")
    assert "no record has a value in the field yaer" in capsys.readouterr().err


def test_warnings_when_a_choice_takes_most(bpe):
    corpus_of([TURKISH, *GOOD[:3], *["Short."] * 5], bpe)
    assert curate(language="tr")["warnings"][0].startswith("--language drops most of the corpus")
    assert "--threshold min-words=off" in curate(rules=True)["warnings"][0]
    Path("test.txt").write_text("Nothing here is in the corpus.")
    result = curate(exclude="test.txt")
    assert (result["warnings"], result["notes"][0]) == ([], "No document overlaps a test set.")
    assert "No document of corpus would be kept: 9 language" in refusal(curate, language="fi")
    assert len(corpusmill.open("kept")) == 9


def test_the_rules_warn_from_a_fifth_and_name_the_rule(bpe):
    corpus_of([*GOOD[:8], BAD["max-hashes"], BAD["max-hashes"]], bpe)
    (warning,) = curate(rules=True)["warnings"]
    assert warning.startswith("the rules drop 20% of the corpus, and max-hashes alone 20%")
    corpus_of([*GOOD[:9], BAD["max-hashes"], BAD["max-hashes"]], bpe)
    assert curate(rules=True)["warnings"] == []


def test_the_plain_report(bpe, capsys):
    footer = "\nAll rights \x1b[31mreserved.\n"
    contacts = ["Write to a.b@example.org.", "Call +90 212 555 01 23.", "Tel: 0 (312) 555 01 23"]
    contacts += ["In 1990-2000, 1.000.000.000 of @them on 2020-01-02 10."]
    texts = [f"{text}{footer}{n}" for text in paragraphs(200) for n in range(2)]
    corpus_of([*texts, *contacts, TURKISH], bpe)
    result = corpusmill.curate("corpus", workers=1)
    assert (result["documents"], result["dropped"], result["out"]) == (405, {}, None)
    assert result["would_drop"]["near-duplicate"] > 190
    assert (round(result["with_email"] * 405), round(result["with_phone"] * 405)) == (1, 2)
    assert result["repeated_lines"][0] == {"line": footer.strip(), "share": 400 / 405}
    held_out = corpusmill.open("corpus").rows(split="validation").account["documents"]
    assert result["validation"] == {"documents": held_out, "with_near_copy": held_out}
    assert held_out > 0
    said = capsys.readouterr().out
    assert "Languages: en" in said
    assert "\x1b" not in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--like good.txt", "--like needs --keep"),
        ("--keep 30%", "--keep needs --like"),
        ("--like good.txt --keep 30", "Give a share such as 30%"),
        ("--like good.txt --keep 130%", "Give a share such as 30%"),
        ("--like good.txt --keep 30%", "Give at least a few pages"),
        ("--exclude absent.txt", "absent.txt does not exist"),
        ("--exclude good.txt", "has no text of 3 or more words"),
        ("--language turkish", "Choose from am, ar"),
        ("--threshold min-wrods=3", "Did you mean min-words?"),
        ("--threshold min-words", "needs a number or off"),
        ("--rules-file good.txt", "must hold keys"),
        ("--where year", "In a shell, put it in quotes"),
        ("--where year=3", "Prepare it with --keep-field year"),
        ("--memory 50MB", "Give at least"),
        ("--out corpus", "is not a selection"),
    ],
)
def test_mistakes(bpe, flags, message):
    corpus_of(GOOD[:2], bpe)
    Path("good.txt").write_text("Two words")
    assert message in refused_command("curate", "corpus", *flags.split())
