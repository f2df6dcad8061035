"""The lines that a browser shows of a page, and the elements that they lie in.

Every character of a shown text goes into a line. Inline tags add nothing and take nothing away,
but that raised and lowered digits stay so: 10<sup>3</sup> is 10³, and not 103.

Items keep their bullets or numbers, a table's cells are parted by tabs, and <pre> keeps its spaces.
Ruby gives the word without its reading. Text is left out if `hidden` or `style` hides it, or a lone
class or id in the page's own <style>.
"""

import re
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from selectolax.lexbor import LexborHTMLParser, LexborNode

from corpusmill._read.raw.mathml import formula_of
from corpusmill._read.raw.numerals import numeral
from corpusmill._read.raw.powers import shifted

_PARAGRAPH, _LINE, _CELL = "\n\n", "\n", "\t"
_PARAGRAPHS = "p h1 h2 h3 h4 h5 h6 pre xmp listing plaintext blockquote table figure hr dl"
_LINES = (
    "div li ul ol menu dir dt dd tr caption figcaption address center details summary fieldset "
    "legend form main article section header footer nav aside hgroup search dialog body"
)
# By its tag, an element has this gap before and after it. All others are inline.
_GAPS = (
    dict.fromkeys(_PARAGRAPHS.split(), _PARAGRAPH)
    | dict.fromkeys(_LINES.split(), _LINE)
    | dict.fromkeys(("td", "th"), _CELL)
)
_VERBATIM = {"pre", "xmp", "listing", "plaintext"}
# These hold code, controls, stand-ins for media, or a reading that stands above its word.
_NO_TEXT_TAGS = (
    "-comment script style template noscript noembed noframes title svg iframe object video audio "
    "canvas select datalist textarea rt rp rtc annotation annotation-xml"
)
_NO_TEXT = set(_NO_TEXT_TAGS.split())
# These are for screen readers, repeat a formula, show only under the mouse, or are page numbers.
_NO_TEXT_CLASSES = (
    ".sr-only, .visually-hidden, .visuallyhidden, .screen-reader-text, .element-invisible, "
    ".katex-html, .headerlink, .mw-editsection, "
    r".pagenum, [role=doc-pagebreak], [epub\:type=pagebreak]"
)
_ONE_TEXT = {"sup", "sub", "math", "img", "script"}
_PICTURED_TEXT = re.compile(
    r"\b(emoji|smiley|latex|tex|formulaInl)\b"
)  # Its `alt` is what it shows.
_MOST_SHIFTED_NODES = 16
# React sends a page's late parts hidden, with such ids, and shows them as they arrive.
_HIDDEN = '[hidden]:not([hidden=until-found], div[id^="S:"])'
_HIDING_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_SIMPLE_SELECTOR = re.compile(r"[a-z]*([.#][A-Za-z_][\w-]*)", re.ASCII)
_NAME_IN_SELECTOR = re.compile(r"[.#][\w-]+")
_MOST_HIDING_RULES = 200
_MOST_TABS = 100
_NO_MARKS = re.compile(r"list-style(-type)?\s*:\s*none")
_NUMERALS = {"a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman"}
_SPACES = re.compile(r"[ \t\n\r\f]{2,}|[\t\n\r\f]")


@dataclass(slots=True)
class Line:
    """A run of text between two blocks' borders. A table's cell is one too."""

    gap: str  # This parts it from the line before.
    mark: str  # This is its bullet or its number, in a list.
    text: str
    unlinked: str  # This is the part of the text that is in no link or button.
    tag: str  # This is the innermost block around it.


@dataclass(slots=True)
class Box:
    """A block element, which holds the lines from `start` up to `stop`."""

    node: LexborNode
    tag: str
    start: int
    stop: int = 0
    items: int = 0  # A numbered list has counted so far.


@dataclass(slots=True)
class _Grid:
    """Where the next cell of a table goes, after those that span several rows or columns."""

    row: int = 0
    first_line: int = 0  # The row begins with this line.
    column: int = -1  # The row's last cell began here.
    filled: dict[int, int] = field(default_factory=dict)  # Each column is taken until this row.

    def place(self, cell: Box) -> int:
        """Return how many columns on from the last cell this one begins."""
        before = self.column
        self.column += 1
        while self.filled.get(self.column, 0) > self.row:
            self.column += 1
        if cell.node.attributes:
            rows, width = _number(cell, "rowspan", 1), _number(cell, "colspan", 1)
            columns = range(self.column, min(self.column + width, _MOST_TABS))
            self.filled |= dict.fromkeys(columns, self.row + rows)
        return self.column - before


@dataclass
class Layout:
    lines: list[Line] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)  # An outer one comes before those in it.
    hidden: list[tuple[int, str]] = field(default_factory=list)  # Each is a line's index, and text.


def layout_of(tree: LexborHTMLParser) -> Layout:
    walk = _Walk(tree)
    if tree.body:
        walk.run(tree.body)
    return walk.layout


def joined(lines: list[Line], is_kept: list[bool]) -> str:
    """Where lines are left out, the widest of their gaps stays."""
    parts: list[str] = []
    gap = ""
    for line, keeps in zip(lines, is_kept, strict=True):
        gap = _wider(gap, line.gap) if gap else line.gap
        if keeps:
            parts += (gap, line.mark, line.text)
            gap = ""
    return "".join(parts[1:])


def _wider(gap: str, other: str) -> str:
    return gap if gap == _PARAGRAPH or other < gap else other  # A tab sorts before a line feed.


def _hidden_in(tree: LexborHTMLParser) -> set[int]:
    """Find what an attribute or the page's own style sheet hides. Other sheets are not fetched."""
    selectors = [_HIDDEN, "dialog:not([open])", *_hiding_rules(tree)]
    styled = tree.css("[style]:not([class*=mwe-math-mathml])")  # Wikipedia shows that as a picture.
    hidden = [x for x in styled if _HIDING_STYLE.search(x.attributes["style"] or "")]
    return {node.mem_id for node in hidden + tree.css(", ".join(selectors))}


def _restyled_in(tree: LexborHTMLParser) -> dict[int, str]:
    """Map an element that its own style lays out like another to the tag of that one."""
    tags: dict[int, str] = {}
    for node in tree.css("span[style*=block], :is(div, p)[style*=pre], div[style*=flex]"):
        style = "".join((node.attributes["style"] or "").split())
        if node.tag == "span":
            tags |= {node.mem_id: "div"} if "display:block" in style else {}
        elif "white-space:pre" in style:
            tags[node.mem_id] = "pre"
        elif "display:flex" in style:
            tags |= {child.mem_id: "div" for child in node.iter() if child.tag == "span"}
    return tags


def _hiding_rules(tree: LexborHTMLParser) -> list[str]:
    """Return the lone classes and ids that a rule hides, and that no other rule may show again."""
    hiding: dict[str, str] = {}
    showing: set[str] = set()
    for sheet in tree.css("style"):
        is_for_screens = sheet.attributes.get("media") in (None, "all", "screen")
        depth = 0
        for rule in re.sub(r"(?s)/\*.*?(\*/|\Z)", "", sheet.text()).split("}"):
            *heads, body = rule.split("{")
            depth += len(heads)
            if heads and ("display" in body or "visibility" in body):
                if not _HIDING_STYLE.search(body):
                    showing.update(_NAME_IN_SELECTOR.findall(heads[-1]))
                elif depth == 1 and is_for_screens:  # A deeper rule is for print or some widths.
                    found = (_SIMPLE_SELECTOR.fullmatch(x.strip()) for x in heads[0].split(","))
                    hiding |= {simple[0]: simple[1] for simple in found if simple}
            depth = max(0, depth - 1)
    return [rule for rule, name in hiding.items() if name not in showing][:_MOST_HIDING_RULES]


class _Walk:
    """Goes through the tree in one loop, as a page may nest deeper than Python's calls can."""

    def __init__(self, tree: LexborHTMLParser) -> None:
        self.layout = Layout()
        self._hidden = _hidden_in(tree)
        self._unseen = self._hidden | {node.mem_id for node in tree.css(_NO_TEXT_CLASSES)}
        self._restyled = _restyled_in(tree)
        self._parts: list[str] = []
        self._unlinked: list[str] = []
        self._open: list[Box] = []
        self._lists: list[Box] = []
        self._grids: list[_Grid] = []
        self._gap = self._mark = self._indent = ""
        self._verbatim = 0
        self._is_cell_empty = False

    def run(self, body: LexborNode) -> None:
        parts, unlinked, unseen = self._parts, self._unlinked, self._unseen
        restyled = self._restyled
        self._enter(body, "body")
        # Each entry is an open element, its tag, and whether it lies in a link.
        above: list[tuple[Any, str, bool]] = [(None, "body", False)]
        node: Any = body.first_child
        in_link = False
        while above:
            if node is None:
                node, tag, in_link = above.pop()
                if tag in _GAPS:
                    self._leave()
                if node is None:
                    return
            elif (tag := node.tag) == "-text":
                parts.append(text := node.text_content)
                if not in_link:
                    unlinked.append(text)
            elif tag in _NO_TEXT and tag != "script":
                pass
            elif unseen and node.mem_id in unseen:
                if node.mem_id in self._hidden:
                    self._see_hidden(node)
            elif tag == "br":
                self._break()
            elif tag in _ONE_TEXT and (text := self._as_one_text(node, tag)):
                parts.append(text)
                if not in_link:
                    unlinked.append(text)
            elif tag != "script":
                if restyled:
                    tag = restyled.get(node.mem_id, tag)
                above.append((node, tag, in_link))
                if tag in _GAPS:
                    self._enter(node, tag)
                elif tag == "button" or (tag == "a" and "href" in node.attrs):
                    in_link = True
                node = node.first_child
                continue
            node = node.next

    def _as_one_text(self, node: LexborNode, tag: str) -> str:
        """Return a formula, an emoji, or a raised or lowered text. Any other gives nothing."""
        if tag == "math":
            return formula_of(node)
        if tag == "script":
            return node.text() if (node.attrs.get("type") or "").startswith("math/tex") else ""
        if tag == "img":
            is_text = _PICTURED_TEXT.search(node.attrs.get("class") or "")
            return (node.attrs.get("alt") or "") if is_text else ""
        # It may be wrapped or in parts, as links to footnotes are.
        text, left = "", [node]
        for _ in range(_MOST_SHIFTED_NODES):
            inner = left.pop()
            if inner.is_text_node:
                text += inner.text_content or ""
            elif inner.mem_id in self._unseen or inner.tag in _GAPS or inner.tag == "br":
                return ""
            elif inner.tag not in _NO_TEXT:
                left += reversed(list(islice(inner.iter(include_text=True), _MOST_SHIFTED_NODES)))
            if not left:
                return shifted(text, tag)
        return ""

    def _see_hidden(self, node: LexborNode) -> None:
        node.strip_tags(["script", "style", "template", "noscript", "svg", "select"])
        if any(map(str.isalpha, text := node.text())):
            self.layout.hidden.append((len(self.layout.lines), " ".join(text.split())))

    def _break(self) -> None:
        if self._verbatim:
            self._parts.append("\n")
        else:
            self._end_line()
            self._gap = _PARAGRAPH if self._gap >= _LINE else _LINE

    def _enter(self, node: LexborNode, tag: str) -> None:
        if self._parts:
            self._end_line()
        box = Box(node, tag, len(self.layout.lines))
        self._open.append(box)
        self.layout.boxes.append(box)
        gap = _GAPS[tag]
        if gap == _CELL:
            # An empty cell keeps its tab, so that the later ones stay in their columns.
            grid = self._grids[-1] if self._grids else _Grid()
            tabs = grid.place(box)
            if grid.first_line == box.start:
                self._indent = _CELL * min(grid.column, _MOST_TABS)
            elif _LINE not in self._gap and len(self._gap) < _MOST_TABS:
                self._gap += _CELL * tabs
            self._is_cell_empty = True
        elif not self._is_cell_empty and not self._mark:
            self._gap = _wider(self._gap, gap)
        if tag in _VERBATIM:
            self._verbatim += 1
        elif tag in ("ul", "ol"):
            if "reversed" in node.attrs:
                box.items = _number(box, "start", sum(x.tag == "li" for x in node.iter())) + 1
            else:
                box.items = _number(box, "start", 1) - 1
            self._lists.append(box)
        elif tag == "table":
            self._grids.append(_Grid())
        elif tag == "tr" and self._grids:
            grid = self._grids[-1]
            grid.row, grid.first_line, grid.column = grid.row + 1, box.start, -1
        elif tag == "li":
            self._mark = self._mark_of(box)

    def _mark_of(self, item: Box) -> str:
        indent = "  " * min(len(self._lists) - 1, 8)
        if not self._lists or (box := self._lists[-1]).tag == "ul":
            return f"{indent}• "
        values = box.node.attributes
        box.items = _number(item, "value", box.items + (-1 if "reversed" in values else 1))
        if _NO_MARKS.search(values.get("style") or ""):
            return ""
        return f"{indent}{numeral(box.items, _NUMERALS.get(values.get('type') or '', ''))}. "

    def _leave(self) -> None:
        if self._parts:
            self._end_line()
        box = self._open.pop()
        box.stop, tag = len(self.layout.lines), box.tag
        if (gap := _GAPS[tag]) == _CELL:
            self._is_cell_empty, self._indent = False, ""
            if box.stop == box.start + 1:  # A cell of one paragraph does not end its row.
                self._gap = ""
        elif not self._is_cell_empty:
            self._gap = _wider(self._gap, gap)
        if tag in _VERBATIM:
            self._verbatim -= 1
        elif tag in ("ul", "ol"):
            self._lists.pop()
        elif tag == "table":
            self._grids.pop()
        elif tag == "li":
            self._mark = ""
            if box.stop == box.start + 1:
                self._gap = _LINE

    def _end_line(self) -> None:
        text = "".join(self._parts)
        if text and not text.isspace():
            # A soft hyphen shows only where a line happens to break.
            text = text.replace("\xad", "")
            text = text.strip("\n").rstrip() if self._verbatim else _SPACES.sub(" ", text).strip()
            is_unlinked = len(self._unlinked) == len(self._parts)
            unlinked = text if is_unlinked else " ".join("".join(self._unlinked).split())
            line = Line(self._gap, self._indent + self._mark, text, unlinked, self._open[-1].tag)
            self.layout.lines.append(line)
            self._gap = self._mark = self._indent = ""
            self._is_cell_empty = False
        elif self._verbatim and "\n" in text:
            self._gap = _PARAGRAPH
        self._parts.clear()
        self._unlinked.clear()


def _number(box: Box, attribute: str, default: int) -> int:
    value = box.node.attributes.get(attribute) or ""
    return int(value) if value.isdecimal() and len(value) < 10 else default
