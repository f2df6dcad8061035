"""Pages, crawls, Wikipedia, Word, PDF and Excel give their text, and keep every promise."""

import bz2
import io
import json
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from office_files import pdf, word, workbook
from raw_files import book, crawl, dump, extracted, page, wet, wiki_page
from support import (
    chunks_in,
    cli,
    files_in,
    kill,
    prepare,
    refusal,
    sentences,
    settle,
    start,
    texts_of,
    wait_for,
    write_jsonl,
)

import corpusmill

TEXT = "The tide comes in twice a day, and the boats wait for it."
FILES = {
    "a.html": lambda: page(TEXT).encode(),
    "a.warc": lambda: crawl([TEXT]),
    "a.warc.gz": lambda: crawl([TEXT], gzip=True),
    "a.warc.wet": lambda: wet([TEXT]),
    "trwiki-pages-articles1.xml-p1p9.bz2": lambda: bz2.compress(dump([wiki_page(TEXT)])),
    "wiki_00": lambda: extracted([TEXT]),
    "a.docx": lambda: word([TEXT]),
    "a.epub": lambda: book([f"<p>{TEXT}</p>"]),
    "a.srt": lambda: f"1\n00:00:01,000 --> 00:00:02,000\n{TEXT}\n".encode(),
    "a.pdf": lambda: pdf([TEXT]),
    "a.xlsx": lambda: workbook(Texts=[["id", "text"], [1, TEXT]]),
}


def shown(capsys):
    corpusmill.show("corpus", seq_len=64, packing="none", rows=2)
    return "".join(capsys.readouterr())


@pytest.mark.parametrize("name", FILES)
def test_each_format_by_its_name_and_alone_in_a_folder(read, name, capsys):
    assert read(f"all/{name}", FILES[name]()) == read("all") == [TEXT]
    assert f"all/{name}" in shown(capsys)


@pytest.mark.parametrize("name", sorted(set(FILES) - {"a.html", "a.srt", "wiki_00"}))
def test_a_file_that_is_cut_short_is_refused_by_name_or_skipped(read, name):
    content, name = FILES[name](), f"all/{name}"
    assert refusal(read, name, content[: len(content) * 7 // 8 - 9]).startswith(name)
    Path("all/z.html").write_text(page("The last file."))
    for given in ("all", shutil.make_archive("a", "gztar", "all")):
        assert read(given, on_error="skip")[-1] == "The last file."
        assert sum(read.report["skipped"].values()) == 1


@pytest.mark.parametrize("name", ["a.warc", "wiki.xml"])
def test_the_records_before_the_damage_are_kept(read, name):
    texts = sentences(5)
    content = crawl(texts) if name == "a.warc" else dump(map(wiki_page, texts))
    assert read(name, content[:-50], on_error="skip") == texts[:4]
    assert read.report["skipped"] == {"damaged-file": 1}


@pytest.mark.parametrize(
    "name", ["a.html", "a.html.gz", "a.epub", "a.srt", "a.pdf", "a.xlsx", "a.docx", "pages.xml"]
)
@pytest.mark.parametrize("content", [b"\xd0\xcf\x11\xe0" * 9, b"\x1f\x8b\x08 no gzip", b"\1\2<a/>"])
def test_a_file_that_is_not_what_its_name_says_costs_only_itself(read, name, content):
    assert name in refusal(read, f"all/{name}", content)
    Path("all/z.html").write_text(page(TEXT))
    assert read("all", on_error="skip") == [TEXT]
    assert sum(read.report["skipped"].values()) == 1


def test_whatever_a_library_raises_makes_a_bad_record(read, monkeypatch):
    from corpusmill._read.raw import page_lines

    def layout_of(tree, real=page_lines.layout_of):
        return {}[7] if "Fog" in tree.text() else real(tree)

    monkeypatch.setattr(page_lines, "layout_of", layout_of)
    assert "record 2: its text cannot be extracted" in refusal(read, "a.warc", crawl(["Fog", TEXT]))
    assert read("a.warc", on_error="skip") == [TEXT]


def test_titles_and_urls_are_fields(read):
    options = {"template": "{title}|{url}|{text}"}
    assert read("a.warc", crawl([TEXT]), **options) == [f"A page|https://example.org/0|{TEXT}"]
    expected = f"Tide|https://tr.example.org/wiki/Tide|{TEXT}"
    assert read("a.xml", dump([wiki_page(TEXT)]), **options) == [expected]


def test_a_page_is_in_the_encoding_that_it_or_its_user_names(read):
    text = "Işık ılık bir öğleden sonra söndü."
    assert read("a.html", page(text, head='<meta charset="iso-8859-9">').encode("cp1254")) == [text]
    assert read("a.html", page(text).encode("utf-16")) == [text]
    assert "--encoding" in refusal(read, "a.html", page(text).encode("cp1254"))
    assert read("a.html", encoding="windows-1254") == [text]


def test_what_a_crawl_holds_besides_pages_is_counted(read):
    others = [
        ("404 Not Found", "text/html", page("Gone").encode()),
        ("200 OK", "image/png", b"\x89PNG"),
        ("200 OK", "text/html", b"<p>\xfe\xfd in no encoding</p>"),
        ("200 OK", "text/html; charset=windows-1254", page("Işık").encode("cp1254")),
    ]
    assert read("a.warc", crawl([TEXT, *others])) == [TEXT, "Işık"]
    assert read.report["skipped"] == {"http-error": 1, "not-a-page": 1, "invalid-encoding": 1}
    assert '"record":3' in Path("corpus/skipped.jsonl").read_text().replace(" ", "")


def test_a_dump_gives_its_articles_without_markup(read):
    article = (
        "{{Infobox|a={{b}}}}'''Tides''' ({{IPA|x}}) follow the [[Moon|moon]].<ref>A book</ref>\n"
        "[[File:Sea.jpg|thumb|The [[sea]]]]<!-- unseen -->\n== Kinds ==\n* Spring &amp; neap\n"
        '{| class="wide"\n| a cell\n|}\n== Sources ==\n{{Reflist}}\n[[Kategori:Deniz]][[de:Tide]]'
    )
    pages = [wiki_page(article), wiki_page("Talk", namespace=1)]
    pages.append(wiki_page("#REDIRECT [[Tide]]", more='<redirect title="Tide"/>'))
    assert read("wiki.xml", dump(pages)) == ["Tides follow the moon.\n\nKinds\nSpring & neap"]
    assert read.report["skipped"] == {"not-an-article": 1, "redirect": 1}
    assert "no MediaWiki dump" in refusal(read, "wiki.xml", "<rss></rss>")


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (
            "-{zh-hant:軟體;zh-hans:软件;}-是-{一种}-产品-{H|zh-cn:甲;zh-tw:乙}-。",
            "软件是一种产品。",
        ),
        ("Град -{R|Wien}- и -{sr-ec:река;sr-el:reka}-.", "Град Wien и река."),
        ("河流。[[分類:地理]]\n[[Rubrika:Voda]] [[Rubrika:Reky]]", "河流。"),
        ("It is {{formatnum:4807}} m, or {{lang|fr|très haut}}.", "It is 4807 m, or très haut."),
        ("One.<ref>Open\n\nTwo.<ref name=a/>\n\nThree.<ref>A\n\nB</ref>", "One.\nTwo.\nThree."),
        ("So <math>e^{{x}} = [[a]]</math> holds.", "So e^{{x}} = [[a]] holds."),
        ("<nowiki>{{a}} &lt;ref></nowiki> is code.", "{{a}} <ref> is code."),
        ("&#xFDD0;\n\ufdd0\n&#xFDD1;7&#xFDD1; seas", "7 seas"),
        ("[[File:A.png|By [[a|b]]]]It [[hold]]s [//a.example 10]<sup>6</sup>.", "It holds 10⁶."),
        ("If a <c and c> d, or x<y.", "If a <c and c> d, or x<y."),
        ("[[Alien: Isolation]]\n* [[:Kategori:Deniz]]", "Alien: Isolation\nKategori:Deniz"),
    ],
)
def test_a_wikis_markup(read, markup, text):
    assert read("wiki.xml", dump([wiki_page(markup)])) == [text]
    assert not read.report["omitted"]


def test_a_wikis_apostrophes_and_code_stay(read):
    markup = "__NOTOC__\nl'''eau''\n''Emma'''s '''''a'''''\nmain() ({{x}}; {{y}}) has __LINE__"
    assert read("wiki.xml", dump([wiki_page(markup)])) == ["l'eau\nEmma's a\nmain() has __LINE__"]


def test_a_hole_between_characters_and_a_dropped_quotation_are_counted(read):
    read("wiki.xml", dump([wiki_page("川は{{convert|5|km}}です。\n{{quote|Go.}}")]))
    assert read.report["omitted"] == {"unexpanded-template": 2}


def test_a_template_that_leaves_a_hole_in_a_sentence_is_counted(read):
    read("wiki.xml", dump([wiki_page("{{Stub}}It is {{convert|5|km}} long.{{sfn|A}}")]))
    assert read.report["omitted"] == {"unexpanded-template": 1}


@pytest.mark.parametrize("opening", ["<div>", "<ref ", "[[a|", "{{", "-{", "[http://a ", "<math>"])
def test_any_number_of_unclosed_things_is_read(read, opening):
    (text,) = read("wiki.xml", dump([wiki_page(f"{opening}b " * 50_000 + "\n\nThe end.")]))
    assert text.endswith("\nThe end.")


def test_stated_limits(read):
    options = {"max_record_size": "100kB"}
    assert "--max-record-size" in refusal(read, "a.html", page(TEXT * 2000), **options)
    assert "over 500,000 tags" in refusal(read, "a.html", "<b>" * 500_001)


def test_a_folder_is_read_whole(read):
    write_jsonl("all/a.jsonl", ["One."])
    Path("all/b.html").write_text(page(TEXT))
    Path("all/c.docx").write_bytes(word(["A letter."]))
    Path("all/d.txt").write_text("A note.")
    assert read("all") == ["One.", TEXT, "A letter.", "A note."]
    assert not read.report["passed_over"]
    assert "raw" in refusal(read, "all", raw_formats=True)


def test_a_readme_does_not_stand_in_for_documents_that_are_not_read(read):
    Path("all").mkdir()
    for name in ("a.doc", "b.odt", "README.md"):
        Path("all", name).write_text("Some text.")
    assert "Most of all is in formats that are not read (a.doc" in refusal(read, "all")
    assert read("all/*.md") == ["Some text."]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_read_whole(read, kind):
    write_jsonl("all/a.jsonl", ["One."])
    Path("all/b.html").write_text(page(TEXT))
    assert read(shutil.make_archive("a", kind, "all")) == ["One.", TEXT]


def test_pages_in_an_archive_keep_within_the_memory(read):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("a.html", page(TEXT) + f"<!--{' ' * 12_000_000}-->")
    least = re.search(r"least (\d+MB)", refusal(read, "a.zip", data.getvalue(), memory="1MB"))[1]
    enough = re.search(r"least (\d+MB)", refusal(read, "a.zip", memory=least))[1]
    assert read("a.zip", memory=enough) == [TEXT]


@pytest.mark.parametrize("index", ["trwiki-20260101-pages-articles-multistream-index", "index"])
def test_a_dumps_index_is_no_text(read, bpe, index):
    Path("wiki").mkdir()
    articles = Path("wiki/trwiki-20260101-pages-articles-multistream.xml.bz2")
    articles.write_bytes(bz2.compress(dump([wiki_page(TEXT)])))
    Path(f"wiki/{index}.txt.bz2").write_bytes(bz2.compress(b"617:10:Tide\n"))
    assert read("wiki") == read(shutil.make_archive("a", "zip", "wiki")) == [TEXT]
    by_a_shell = prepare(sorted(Path("wiki").iterdir()), bpe)
    assert texts_of(by_a_shell) == [TEXT]
    assert list(by_a_shell.report["passed_over"]) == [f"wiki/{index}.txt.bz2"]


def test_an_index_by_itself_is_refused(read):
    name = "trwiki-latest-pages-articles-multistream-index.txt"
    assert "Give the dump itself" in refusal(read, name, "617:10:Tide\n")
    assert read(name, format="txt") == ["617:10:Tide"]


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_a_missing_library_stops_a_folder_that_has_other_text_too(read, monkeypatch, on_error):
    write_jsonl("all/a.jsonl", ["One."])
    Path("all/b.pdf").write_bytes(pdf([TEXT]))
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    assert 'pip install ".[formats]"' in refusal(read, "all", on_error=on_error)


def test_other_documents_and_a_password_are_named_as_such(read):
    assert "Save it as .docx" in refusal(read, "a.doc", b"\xd0\xcf\x11\xe0" + bytes(99))
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", TEXT)
        archive.infolist()[0].flag_bits |= 1
    said = refusal(read, "a.zip", data.getvalue())
    assert "password" in said
    assert "damaged" not in said


def test_a_missing_library_names_the_extra(read, monkeypatch):
    content = pdf([TEXT])
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    assert "[formats]" in refusal(read, "a.pdf", content)


def test_only_a_changed_pages_chunk_is_extracted_again(read, monkeypatch):
    from corpusmill._read.raw import web

    texts, real, extracted = sentences(200), web.main_text, []
    monkeypatch.setattr(web, "main_text", lambda page: extracted.append(page) or real(page))
    Path("all").mkdir()
    for number, text in enumerate(texts):
        Path(f"all/{number:03}.html").write_text(page(text), "utf-8")
    assert read("all", chunk_size="4kB") == texts
    assert len(extracted) == 200
    Path("all/100.html").write_text(page(texts[100]), "utf-8")
    settle()
    read("all", chunk_size="4kB")
    assert len(extracted) == 200
    Path("all/100.html").write_text(page(TEXT))
    assert read("all", chunk_size="4kB")[100] == TEXT
    assert 200 < len(extracted) < 240


@pytest.mark.kills
@pytest.mark.parametrize("name", ["a.warc.gz", "wiki.xml"])
def test_a_killed_job_ends_with_the_same_corpus(bpe, name):
    texts = sentences(6000)
    is_crawl = "warc" in name
    Path(name).write_bytes(crawl(texts, gzip=True) if is_crawl else dump(map(wiki_page, texts)))
    command = ("prepare", name, "--tokenizer", bpe, "--chunk-size", "8kB", "--out", "corpus")
    process = start(*command)
    wait_for(lambda: len(chunks_in()) > 5)
    kill(process)
    report = json.loads(cli(*command, "--json").stdout)
    assert 0 < report["documents_tokenized"] < len(texts)
    assert texts_of(corpusmill.open("corpus")) == texts
    cli(*command[:-1], "whole", "--workers", 1, env={"CORPUSMILL_CACHE": "other"})
    assert files_in("whole/chunks") == files_in("corpus/chunks")


def test_show_warns_of_markup(bpe, capsys):
    for texts, is_warned in ((sentences(50), False), (map(page, sentences(50)), True)):
        prepare(write_jsonl("in.jsonl", texts), bpe)
        assert ("tags or wiki markup" in shown(capsys)) is is_warned
