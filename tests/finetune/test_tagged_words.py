"""Tagged words in the forms that people have, as `finetune` and `curate --exclude` read them."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from office_files import workbook
from support import refusal, write_jsonl

from corpusmill import CorpusmillError
from corpusmill._base.console import Console, SilentConsole
from corpusmill._curate.samples import read_texts
from corpusmill._read.settings import ReadSettings
from corpusmill._read.token_lists import as_list
from corpusmill._tasks.conll import holds_tagged_words, read_sentences
from corpusmill._tasks.entities import are_entity_tags, continuing, entities
from corpusmill._tasks.examples import Columns

SENTENCES = [
    (("Ada", "Stone", "said", '"', "it's", ",", "#"), ("B-PER", "I-PER", "O", "O", "O", "O", "O")),
    (("#", "1", "is", "Ankara"), ("O", "O", "O", "B-LOC")),
    (("#izmir", "won", "."), ("B-LOC", "O", "O")),
]
RECORDS = [{"id": n, "tokens": list(w), "ner_tags": list(t)} for n, (w, t) in enumerate(SENTENCES)]


def lines(line, above="", between="\n", quotes=""):
    """Write each word by `line`, with its sentence's number s and its own number n."""

    def cell(word):
        return '"' + word.replace('"', '""') + '"' if word in quotes else word

    return between.join(
        above.format(s=s)
        + "".join(
            line.format(s=s, n=n, word=cell(word), tag=tag, once=f"Sentence: {s}" * (n == 1)) + "\n"
            for n, (word, tag) in enumerate(zip(*sentence, strict=True), start=1)
        )
        for s, sentence in enumerate(SENTENCES, start=1)
    )


def read(name, content=None, text_keys=(), label_key=""):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_sentences(name, Columns(text_keys, label_key), ReadSettings(), Console())


ROWS = [row for pair in SENTENCES for row in (*zip(*pair, strict=True), ())]
FORMS = {
    "plain.txt": lines("{word} {tag}"),
    "no-suffix.train": lines("{word} _ _ {tag}"),
    "phrases.conll": lines("{word} NN B-NP {tag}"),
    "header.tsv": "word\ttag\n" + lines("{word}\t{tag}"),
    "headers.conll": lines("{word}\t{tag}", above="Token\tNER\n"),
    "comments.conll": lines("{word} {tag}", above="# {s}\n"),
    "sources.tsv": lines("{n}\t{word}\t{tag}\tO", above="#\tsource {s}\t[2020]\n"),
    "windows.conll": lines("{word}\t{tag}").replace("\n", "\r\r\n"),
    "tag-first.bio": lines("{tag}\t{word}"),
    "ids.conll": lines("s{s}\t{word}\t{tag}"),
    "ids-alone.conll": lines("{s}\t{word}\t{tag}", between=""),
    "numbers-alone.conll": lines("{n}\t{word}\t{tag}", between=""),
    "ids-and-numbers.conll": lines("doc/{s} 0 {n} {word} {tag}"),
    "excel.tsv": lines("{word}\t{tag}", between="\t\n", quotes='",'),
    "semicolons.tsv": lines("{word};{tag}", between=";\n", quotes='"'),
    "rows.csv": "Sentence #,Word,POS,Tag\n" + lines("{once},{word},X,{tag}", "", "", '",'),
    "rows.xlsx": workbook(Words=[("word", "tag"), *ROWS], Notes=[["Made in May"], ["by us"]]),
    "lists.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "lists.json": json.dumps(RECORDS, indent=1),
    "other-names.json": json.dumps([{"y": tags, "x": words} for words, tags in SENTENCES]),
    "pandas.csv": pd.DataFrame(RECORDS).to_csv(),
    "spaces.tsv": "text\tlabels\n"
    + "".join(f"{' '.join(w)}\t{' '.join(t)}\n" for w, t in SENTENCES),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_sentences_to_finetune_and_to_exclude(name, capsys):
    assert read(name, FORMS[name]).examples == SENTENCES
    assert "Warning" not in capsys.readouterr().err
    assert holds_tagged_words(name, ReadSettings())
    texts = [text.text for text in read_texts(name, ReadSettings(), Console())]
    assert texts[:3] == [" ".join(words) for words, _ in SENTENCES]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "text\tlabel\nIt was good.\tB\nIt was slow.\tO\n"),
        ("a.tsv", "word\tlabel\ngood\t1\nbad\t0\nfine\t1\nslow\t0\n"),
        ("a.tsv", "这部电影很好看\t好\n太慢了\t差\n"),
        ("a.csv", "text,labels\nIt was good.,\"['a', 'b', 'c']\"\nIt was slow.,\"['a']\"\n"),
        ("a.csv", "good,bad\nDogs bark,Dogs barks\nCats sit,Cats sits\n"),
        ("a.jsonl", '{"tokens": ["It", "was", "good"], "label": 1}\n'),
        ("a.txt", "It was good.\n\nIt was far too slow.\n"),
    ],
)
def test_other_tables_are_not_taken_for_tagged_words(name, content):
    Path(name).write_text(content, encoding="utf-8")
    assert not holds_tagged_words(name, ReadSettings())


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "saved"])
def test_what_datasets_writes_is_read(name):
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    table = datasets.Dataset.from_list(RECORDS)
    if name == "a.csv":  # It has NumPy's lists, without commas.
        table.to_csv(name)
    else:
        table = datasets.Dataset.from_list(
            [x | {"ner_tags": list(map(names.index, x["ner_tags"]))} for x in RECORDS]
        ).cast_column("ner_tags", datasets.Sequence(datasets.ClassLabel(names=names)))
        table.save_to_disk(name) if name == "saved" else table.to_parquet(name)
    assert read(name).examples == SENTENCES


@given(st.lists(st.text()) | st.lists(st.integers()))
def test_a_list_comes_back_as_python_or_json_wrote_it(items):
    assert as_list(repr(items)) == as_list(json.dumps(items)) == items


def test_the_files_of_one_task_may_differ_in_form():
    found = [read(name, FORMS[name]).columns for name in ("plain.txt", "lists.jsonl")]
    assert read("lists.jsonl", None, *found[0][:2]).examples == SENTENCES
    assert read("plain.txt", None, *found[1][:2]).examples == SENTENCES


def test_of_several_lists_the_entities_are_taken_and_the_others_named(capsys):
    write_jsonl("a.jsonl", [{"pos_tags": [7] * len(x["tokens"])} | x for x in RECORDS])
    assert read("a.jsonl").examples == SENTENCES
    assert "For pos_tags, give --label-key" in capsys.readouterr().err
    assert read("a.jsonl", label_key="pos_tags").examples[2].labels == ("7", "7", "7")
    assert "numbers for tags" in capsys.readouterr().err


def test_nested_entities_are_asked_about():
    content = lines("{n}\t{word}\t{tag}\tO").replace("B-LOC\tO", "B-LOC\tB-ORG", 1)
    assert "--label-key 2" in refusal(read, "a.tsv", content)
    assert read("a.tsv", label_key="2").examples == SENTENCES


def test_conllu_that_is_aligned_with_spaces():
    content = "1   We   we   PRON  _ _ 0 dep _\t_\n2   go   go   VERB  _ _ 0 dep _\tSpaceAfter=No\n"
    assert read("a.conllu", content).examples == [(("We", "go"), ("PRON", "VERB"))]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "I\tO\n#love\nAnkara\tB-LOC\n", "line 2: this line has 1 column"),
        ("a.conll", "1.1\tx\ty\tz\n", "which column holds the tags"),
        ("a.conll", "".join(f"NOUN w{n}\n" for n in range(30)), "which column holds the words"),
        ("a.tsv", "It was good.\tyes\nIt was slow.\tno\n", "--task classify"),
        ("a.jsonl", '{"text": "It was good.", "label": 1}\n', "a list of words"),
        ("a.jsonl", FORMS["lists.jsonl"].replace(', "won"', ""), "line 3: it has 2 words and 3"),
        (
            "a.csv",
            FORMS["pandas.csv"].replace("['#izmir", "<b>['#izmir"),
            "line 4: tokens is no list",
        ),
    ],
)
def test_what_could_be_misread_is_refused(name, content, message):
    assert message in refusal(read, name, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines("{word} {tag}").replace("won O", "won 0"), "line 15: '0' is no tag of an entity"),
        ("a O\nb B-X\n" * 150, "300 words in 1 sentence"),
        ("a O\n\nb B-X\n\n" * 10, "has one word"),
    ],
)
def test_what_is_probably_a_mistake_is_warned_of(content, message, capsys):
    read("a.conll", content)
    assert message in capsys.readouterr().err


CELLS = [
    "#",
    "1",
    "2",
    "1-2",
    "1.1",
    "O",
    "B-X",
    "word",
    "tag",
    '"',
    '""""',
    "",
    "s1",
    "a b",
    "[1]",
]


@given(
    st.lists(st.lists(st.sampled_from(CELLS), max_size=4), max_size=8),
    st.sampled_from([("a.conll", "\t"), ("a.txt", " "), ("a.csv", ","), ("a.tsv", "\t")]),
)
def test_any_lines_give_tagged_words_or_a_plain_error(rows, form):
    name, delimiter = form
    Path(name).write_text("".join(delimiter.join(row) + "\n" for row in rows))
    try:
        read_texts(name, ReadSettings(), SilentConsole())
        found = read_sentences(name, Columns((), ""), ReadSettings(), SilentConsole())
    except CorpusmillError as error:
        assert name in str(error)  # noqa: PT017
    else:
        assert all(len(words) == len(tags) > 0 for words, tags in found.examples)


@pytest.mark.parametrize(
    ("tags", "later"),
    [
        ("B-A M-A E-A O S-A", "I-A"),
        ("B-A I-A L-A O U-A", "I-A"),
        ("B_A I_A I_A O B_A", "I_A"),
        ("A-B A-I A-E O A-S", "A-I"),
        ("b-A i-A i-A o b-A", "i-A"),
    ],
)
def test_entities_in_every_scheme_and_spelling(tags, later):
    tags = tags.split()
    assert are_entity_tags(tags)
    assert entities(tags) == {("A", 0, 3), ("A", 4, 5)}
    assert list(map(continuing, tags[:4])) == [later, *tags[1:4]]


@pytest.mark.parametrize("tags", ["NOUN VERB", "S M L", "O", "B-A NN", "NN-TL IN"])
def test_other_tags_mark_no_entities(tags):
    assert not are_entity_tags(tags.split())
