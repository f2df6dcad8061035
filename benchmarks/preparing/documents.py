"""`documents.py FOLDER [NAME...]`: our text of each file, beside another program's.

With names, only those files are read, and the words that either side lacks are printed.
The second opinions need `pdftotext` and `soffice`, as from Debian's poppler-utils and libreoffice.
Those of pages and books need `pip install trafilatura` and `pandoc`.
"""

import csv
import re
import subprocess
import sys
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from warcio import ArchiveIterator

from benchmarks.harness import row, table
from corpusmill import CorpusmillError
from corpusmill._base.console import SilentConsole
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import find_sources, inputs_of
from corpusmill._read.tables import read_records

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
# This is UTF-8, with the cells as they are shown, and a file for each sheet.
EVERY_SHEET = "csv:Text - txt - csv (StarCalc):44,34,76,1,,0,false,true,true,false,false,-1"


def output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True).stdout.decode()


def pdftotext(path: Path) -> str:
    return output("pdftotext", path, "-")


def converted(path: Path, form: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        output("soffice", "--headless", "--convert-to", form, "--outdir", folder, path)
        return [file.read_text("utf-8-sig") for file in sorted(Path(folder).iterdir())]


def writer(path: Path) -> str:
    return "".join(converted(path, "txt:Text (encoded):UTF8"))


def calc(path: Path) -> str:
    sheets = (csv.reader(sheet.splitlines(True)) for sheet in converted(path, EVERY_SHEET))
    return "\n".join("\t".join(cells) for sheet in sheets for cells in sheet)


def trafilatura(path: Path) -> str:
    """It is given a crawl's pages, and leaves out readers' comments as datatrove has it do."""
    from trafilatura import extract

    pages = [path.read_bytes()]
    if ".warc" in path.suffixes:
        with path.open("rb") as file:
            records = (x for x in ArchiveIterator(file) if x.rec_type in ("response", "resource"))
            pages = [record.content_stream().read() for record in records]
    return "\n".join(extract(page, include_comments=False) or "" for page in pages)


def pandoc(path: Path) -> str:
    return output("pandoc", "--to", "plain", path)


# By a file's suffix, this has the name of each second opinion and its function.
SECOND_OPINIONS: dict[str, dict[str, Callable[[Path], str]]] = {
    ".pdf": {"pdftotext": pdftotext},
    ".docx": {"LibreOffice": writer},
    ".xlsx": {"LibreOffice": calc},
    ".html": {"Trafilatura": trafilatura},
    ".warc": {"Trafilatura": trafilatura},
    ".epub": {"pandoc": pandoc},
}


def our_text(path: Path) -> str:
    """Return the text of all the records. A sheet gives all its cells, with those of its header."""
    settings = ReadSettings(no_header=True)
    sources = find_sources(inputs_of(str(path)), settings).sources
    try:
        records = read_records(sources, settings, str(path), SilentConsole())
    except CorpusmillError as error:
        print(error, file=sys.stderr)
        return ""
    return "\n".join(
        "\t".join(record.as_shown.values()) if record.file.sheet else record.text("text")
        for record in records
    )


def words(text: str) -> Counter[str]:
    return Counter(WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "none"


def compare(name: str, opinion: Callable[[Path], str], paths: list[Path], is_told: bool) -> None:
    table("File", f"Words by {name}", "We keep", "Our words", f"{name} keeps")
    totals = Counter[str]()
    for path in paths:
        ours, theirs = words(our_text(path)), words(opinion(path))
        counts = {"ours": ours.total(), "theirs": theirs.total(), "both": (ours & theirs).total()}
        totals.update(counts)
        report(path.name, **counts)
        if is_told:
            print("Only theirs:", *(f"{w}*{n}" for w, n in (theirs - ours).most_common(80)))
            print("Only ours:", *(f"{w}*{n}" for w, n in (ours - theirs).most_common(80)))
    report(f"All {len(paths)}", **totals)


def report(name: str, ours: int, theirs: int, both: int) -> None:
    row(name, f"{theirs:,}", share(both, theirs), f"{ours:,}", share(both, ours))


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    files = [path for path in sorted(Path(folder).rglob("*")) if not names or path.name in names]
    for suffix, opinions in SECOND_OPINIONS.items():
        if paths := [path for path in files if path.name.removesuffix(".gz").endswith(suffix)]:
            for name, opinion in opinions.items():
                compare(name, opinion, paths, bool(names))
