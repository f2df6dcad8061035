"""A reader's revision makes only its chunks again, and the parts that it leaves out are counted."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from office_files import pdf, workbook
from raw_files import page
from support import prepare, settle, texts_of, write_jsonl

import corpusmill
from corpusmill._read import records
from corpusmill._read.formats import FORMATS
from corpusmill._read.raw import excel, extraction, web

TEXT = "The ferry leaves at noon, whatever the weather may be."


@pytest.fixture(autouse=True)
def forget_extracted_text():
    """These tests replace an extractor, whose last result is remembered."""
    yield
    records.extracted.cache_clear()


def revise(monkeypatch, name):
    monkeypatch.setitem(FORMATS, name, FORMATS[name]._replace(revision=99))


@pytest.mark.parametrize("given", ["all/a.html", "all", "all.zip", "unnamed"])
@pytest.mark.parametrize("trust_sizes", [False, True])
def test_a_revised_reader_gives_its_text_and_says_so(bpe, monkeypatch, given, trust_sizes):
    Path("all").mkdir()
    for name in ("all/a.html", "unnamed"):
        Path(name).write_text(page(TEXT))
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write("all/a.html")
    settle()
    options = {"trust_sizes": trust_sizes, "format": "html" if given == "unnamed" else "auto"}
    assert texts_of(prepare(given, bpe, **options)) == [TEXT]

    monkeypatch.setattr(web, "main_text", lambda content, **options: {"text": "Better."})
    records.extracted.cache_clear()
    revise(monkeypatch, "pdf")
    assert prepare(given, bpe, **options).report["up_to_date"]
    revise(monkeypatch, "html")
    assert texts_of(corpusmill.open("corpus")) == [TEXT]
    (reason,) = corpusmill.explain(given, bpe, "corpus", quiet=True, **options)["reasons"]
    assert reason.startswith(
        f"this release reads html otherwise than the one that prepared {given}"
    )
    corpus = prepare(given, bpe, **options)
    assert (texts_of(corpus), corpus.report["reasons"]) == (["Better."], [reason])
    assert prepare(given, bpe, **options).report["up_to_date"]


def test_the_chunks_of_other_formats_stay(bpe, monkeypatch):
    write_jsonl("all/a.jsonl", [TEXT] * 100)
    Path("all/b.xlsx").write_bytes(workbook(Texts=[["text"], ["One."], ["Two."]]))
    Path("all/c.pdf").write_bytes(pdf([TEXT] * 9))
    settle()
    prepare("all", bpe, chunk_size="1kB")
    revise(monkeypatch, "xlsx")
    report = prepare("all", bpe, chunk_size="1kB").report
    assert report["documents_tokenized"] == 2
    assert "reads xlsx otherwise" in report["reasons"][0]


def test_omitted_parts_are_told_with_their_place_also_on_reuse(bpe, monkeypatch, capsys):
    def main_text(content, **options):
        omission = extraction.Omission("blurred-line", "lines 2 and 3 are blurred", 2)
        return extraction.Extracted({"text": TEXT}, [omission] * (b"Fog" in content))

    def read_excel(stream, file, read=excel.read_excel):
        yield from read(stream, file)
        file.unit = "row"
        for row in (4, 7, 9):
            file.omit("torn-row", row, "the row is torn")

    monkeypatch.setattr(web, "main_text", main_text)
    monkeypatch.setattr(excel, "read_excel", read_excel)
    Path("all").mkdir()
    Path("all/a.html").write_text("Sun")
    Path("all/b.html").write_text("Fog")
    Path("all/c.xlsx").write_bytes(workbook(Texts=[["text"], [TEXT]]))
    settle()
    of_row = {"row": 4, "reason": "torn-row", "count": 3, "detail": "the row is torn"}
    of_page = {
        "page": 1,
        "reason": "blurred-line",
        "count": 2,
        "detail": "lines 2 and 3 are blurred",
    }
    for call, folder in enumerate(["all", "all", "moved"]):
        if folder == "moved":
            shutil.move("all", folder)
        report = prepare(folder, bpe, quiet=False).report
        assert report["documents_tokenized"] == (0 if call else 3)
        assert report["omitted"] == {"blurred-line": 2, "torn-row": 3}
        listed = list(map(json.loads, Path("corpus/omitted.jsonl").read_text().splitlines()))
        assert report["omissions"] == listed
        assert listed == [
            {"file": str(Path(folder, "c.xlsx").absolute())} | of_row,
            {"file": str(Path(folder, "b.html").absolute())} | of_page,
        ]
        said = capsys.readouterr().err
        assert "Parts left out: 2 blurred-line, 3 torn-row." in said
        assert f"{folder}/b.html, page 1: lines 2 and 3 are blurred." in said
    assert prepare("moved/a.html", bpe).report["omitted"] == {}
    assert not Path("corpus/omitted.jsonl").exists()
