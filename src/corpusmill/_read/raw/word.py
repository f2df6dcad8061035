"""The text of a Word file, as it reads with all changes accepted: a line for each paragraph.

A table's row is a line too. A text box follows its paragraph, an imported part stands in its place,
and footnotes and endnotes follow the body, with marks such as ¹. Bullets are not written.
"""

import email
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from xml.etree.ElementTree import Element

from corpusmill._read.raw import symbols, web
from corpusmill._read.raw.documents import too_large
from corpusmill._read.raw.extraction import Extracted, NoTextError, Omission
from corpusmill._read.raw.office_package import Package, is_on, setting
from corpusmill._read.raw.powers import shifted
from corpusmill._read.raw.word_formulas import formula_text
from corpusmill._read.raw.word_styles import Lists, Styles

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_NOT_SHOWN = ("del", "moveFrom")  # Moved text is stored at both its places.
_NOTES = {"footnoteReference": "footnotes", "endnoteReference": "endnotes"}
_OBJECTS = ("OLEObject", "objectEmbed", "chart", "relIds")  # The last is a SmartArt diagram.
_PRIVATE = re.compile("[\uf020-\uf0ff]")
# Before it had an element for ruby, Word wrote a field that sets the reading above the word.
_RUBY_FIELD = re.compile(r"\\o ?(?:\\a\w ?)?\(\\s ?\\up ?\d+\([^()]*\)[,;]([^()]*)\)")
_SYMBOL_FIELD = re.compile(r'\s*SYMBOL +(\d{1,5}) .*?\\f +"([^"]*)"')
_ORDINAL = re.compile(r"[^\W\d_]{2,}|[aeo]")
_LEFT_OUT = {
    "hidden-text": "text that is marked as hidden is not read",
    "ruby": "the readings above words are not read",
    "comment": "comments are not read",
    "running-line": "headers and footers are not read",
    "embedded-object": "charts, diagrams and objects such as old equations are not read",
    "imported-part": "an imported part could not be read. Saving the file in Word merges it",
    "unreadable-character": "a font does not say what some of its signs are",
}


def word_text(content: bytes, limit: int) -> Extracted:
    job = _Job(limit)
    try:
        document = _Document(content, job)
        lines = [line.rstrip() for line in document.text().splitlines() if line.strip()]
    except (EOFError, RecursionError) as error:
        cause = error if isinstance(error, EOFError) else "its parts are nested too deeply"
        detail = f"it is damaged, has a password, or is no Word file ({cause})"
        raise NoTextError("invalid-document", f"{detail}. Save it again as .docx") from None
    if len(text := "\n".join(lines)) > limit:
        raise too_large(limit)
    omissions = [Omission(x, why, job.left_out[x]) for x, why in _LEFT_OUT.items()]
    omissions = [omission for omission in omissions if omission.parts]
    if omissions and not text:
        raise NoTextError(omissions[0].reason, omissions[0].detail, is_fault=False)
    return Extracted({"text": text, "title": document.title}, omissions)


class _Job:
    """What a file has in common with the documents that are imported into it."""

    def __init__(self, limit: int) -> None:
        self.left_out: Counter[str] = Counter()
        self._limit, self._unpacked = limit, 0

    def spend(self, size: int) -> None:
        self._unpacked += size
        if self._unpacked > self._limit:
            raise too_large(self._limit)


class _Document:
    def __init__(self, content: bytes, job: _Job) -> None:
        self._job, self._package = job, Package(io.BytesIO(content), job.spend)
        outer = dict(self._package.relations("").values())
        self._name = outer.get("officeDocument", "word/document.xml")
        about = self._package.tree(outer.get("core-properties", "docprops/core.xml"))
        self.title = about.findtext("title", "")
        self._relations = self._package.relations(self._name)
        self._styles = Styles(self._part("styles"))
        self._lists = Lists(self._part("numbering"), self._styles)
        self._style: str | None = None  # This is the style of the paragraph that is being read.
        self._boxes: list[str] = []  # These are its text boxes.
        self._fields: list[str] = []  # These are the instructions of the fields that are open.
        self._marks: dict[tuple[str, str], str] = {}  # Each note that is referred to has one.

    def _part(self, kind: str) -> Element:
        return self._package.tree(dict(self._relations.values()).get(kind, ""))

    def text(self) -> str:
        if (body := self._package.tree(self._name).find("body")) is None:
            raise EOFError("it has no body")
        texts = [self._content(body), *self._notes()]
        for kind, name in set(self._relations.values()):
            if kind in ("header", "footer"):
                paragraphs = self._package.tree(name).iter("p")
                self._job.left_out["running-line"] += sum(map(_has_text, paragraphs))
        return "\n".join(texts)

    def _notes(self) -> Iterator[str]:
        kinds = {kind for kind, _ in self._marks}
        notes = {(kind, x.get("id", "")): x for kind in kinds for x in self._part(kind)}
        for key, mark in list(self._marks.items()):
            if key in notes:
                yield f"{mark} {self._content(notes[key]).strip()}".lstrip()

    def _content(self, parent: Element) -> str:
        """Neighbouring runs are raised or lowered together, as Word may split any word."""
        parts, are_fractions = [], []
        for shift, group in groupby(parent, self._shift_of):
            elements = list(group)
            texts = list(map(self._text_of, elements))
            if shift:
                texts = [re.sub(r"\S+", _SHIFTS[shift], "".join(texts))]
            parts += texts
            are_fractions += [False] if shift else [x.tag == "m:f" for x in elements]
        return symbols.in_a_row(parts, are_fractions)

    def _shift_of(self, element: Element) -> str | None:
        shift = self._styles.of_run(element, "vertAlign") if element.tag == "r" else None
        return shift if shift in _SHIFTS else None

    def _text_of(self, element: Element) -> str:
        match tag := element.tag:
            case "t" | "m:t":
                return element.text or ""
            case "r" | "m:r":
                return self._run(element)
            case "p":
                return self._paragraph(element)
            case "tr":
                return self._row(element)
            case "txbxContent":
                text = self._content(element)
                self._boxes.append(f"\n{text}\n")
                return ""
            case "AlternateContent":  # It has the same thing for newer and for older programs.
                boxes = len(self._boxes)
                for choice in element:
                    before = self._job.left_out.total()
                    text = self._content(choice)
                    if text or self._boxes[boxes:] or self._job.left_out.total() > before:
                        return text
                return ""
            case "sym":
                code = element.get("char", "")
                is_valid = re.fullmatch("[0-9a-fA-F]{1,4}", code)
                return self._symbol(element.get("font", ""), int(code, 16) if is_valid else 0)
            case "instrText" if self._fields:
                self._fields[-1] = (self._fields[-1] + (element.text or ""))[:500]
                return ""
            case "fldChar":
                return self._field_border(element.get("fldCharType", "")) + _choice_in(element)
            case "textpath":  # This is WordArt.
                return element.get("string", "")
            case "altChunk":
                _, name = self._relations.get(element.get("id", ""), ("", ""))
                return f"\n{self._imported(name) or self._leave_out('imported-part')}\n"
            case "rt" | "commentReference":
                return self._leave_out("ruby" if tag == "rt" else "comment")
        if tag in _CHARACTERS:
            return _CHARACTERS[tag]
        if tag in _NOT_SHOWN or tag.endswith("Pr"):
            return ""
        if tag in _NOTES:
            number = str(len(self._marks) + 1)
            mark = "" if is_on(element.get("customMarkFollows")) else symbols.as_power(number)
            return self._marks.setdefault((_NOTES[tag], element.get("id", "")), mark)
        if tag in _OBJECTS:
            return self._leave_out("embedded-object")
        return formula_text(element, self._content) if tag[:2] == "m:" else self._content(element)

    def _leave_out(self, reason: str) -> str:
        self._job.left_out[reason] += 1
        return ""

    def _paragraph(self, paragraph: Element) -> str:
        outer, properties = (self._style, self._boxes), paragraph.find("pPr")
        self._style, self._boxes = setting(properties, "pStyle"), []
        # Without its mark, a paragraph runs on into the next.
        has_mark = not self._styles.is_hidden(properties, self._style) and all(
            setting(properties, "rPr", change) is None for change in _NOT_SHOWN
        )
        label = self._lists.label(properties) if has_mark else ""
        text = self._content(paragraph)
        text = (f"{label} {text}" if label and text.strip() else text) + "".join(self._boxes)
        self._style, self._boxes = outer
        frame = None if properties is None else properties.find("framePr")
        is_drop_cap = frame is not None and frame.get("dropCap", "none") != "none"
        return text + "\n" * (has_mark and not is_drop_cap)

    def _row(self, row: Element) -> str:
        if setting(row, "trPr", "del") is not None:
            return ""
        cells = "\t".join(" ".join(self._content(cell).split()) for cell in _cells(row))
        return f"\n{cells.rstrip()}\n"

    def _run(self, run: Element) -> str:
        if self._styles.is_hidden(run, self._style):
            return self._leave_out("hidden-text") if _has_text(run) else ""
        text = self._content(run)
        fonts = run.find("rPr/rFonts")
        font = "" if fonts is None else fonts.get("ascii", "")
        if symbols.symbol(font, ord(" ")) and run.find("t") is not None:
            text = "".join(self._symbol(font, ord(x)) if x > " " else x for x in text)
        elif not text.isascii():
            text = _PRIVATE.sub(lambda found: self._symbol(font, ord(found[0])), text)
        return text

    def _symbol(self, font: str, code: int) -> str:
        if found := symbols.symbol(font, code):
            return found
        is_own = 0xFF < code < 0xD800 or 0xF900 <= code < 0xFFFD
        return chr(code) if is_own else self._leave_out("unreadable-character")

    def _field_border(self, kind: str) -> str:
        """Most fields store their result as text. One that draws a formula has none."""
        if kind == "begin":
            self._fields.append("")
        elif kind == "end" and self._fields:
            instruction = self._fields.pop()
            if instruction.upper().split()[:1] == ["EQ"]:
                ruby = _RUBY_FIELD.search(instruction)
                self._leave_out("ruby" if ruby else "embedded-object")
                return ruby[1] if ruby else ""
            if symbol := _SYMBOL_FIELD.match(instruction):
                return self._symbol(symbol[2], int(symbol[1]))
        return ""

    def _imported(self, name: str) -> str:
        """Programs that write Word files often leave a page or a document for Word to merge."""
        content = self._package.read(name)
        if content.startswith(b"PK"):
            with suppress(EOFError):
                return _Document(content, self._job).text()
        elif name.endswith(".txt"):
            with suppress(UnicodeDecodeError):
                return content.decode("utf-8-sig")
        elif name.endswith((".mht", ".mhtml")):
            for part in email.message_from_bytes(content).walk():
                page = part.get_payload(decode=True)
                if part.get_content_type() == "text/html" and isinstance(page, bytes):
                    return _page_text(page, part.get_content_charset(""))
        elif name.endswith((".htm", ".html", ".xhtml")):
            return _page_text(content, "")
        return ""


def _page_text(content: bytes, label: str) -> str:
    with suppress(NoTextError):
        return web.main_text(content, label=label, has_menus=False).fields["text"]
    return ""


def _choice_in(field: Element) -> str:
    """A form's drop-down list stores only the number of the entry that it shows."""
    if (entries := field.find("ffData/ddList")) is None:
        return ""
    texts = {str(n): x.get("val", "") for n, x in enumerate(entries.iterfind("listEntry"))}
    return texts.get(setting(entries, "result") or "0", "")


def _has_text(element: Element) -> bool:
    return any((x.text or "").strip() for x in element.iter() if x.tag in ("t", "m:t"))


def _cells(parent: Element) -> Iterator[Element]:
    for child in parent:
        yield from [child] if child.tag == "tc" else _cells(child)


def _raised(found: re.Match[str]) -> str:
    """The ending of 1st or 2e, and a sign such as †, are clear as they are."""
    text = found[0]
    first = (text.lstrip("-+−–") or text)[0]
    is_clear = _ORDINAL.fullmatch(text) or not (first.isalpha() or first.isdecimal())
    return symbols.raised(text) or (text if is_clear else symbols.as_power(text))


_SHIFTS = {"superscript": _raised, "subscript": lambda found: shifted(found[0], "sub") or found[0]}
