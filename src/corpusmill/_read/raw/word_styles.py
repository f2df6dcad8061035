"""What a Word file's styles and lists add to its text, or take from it."""

import re
from xml.etree.ElementTree import Element

from corpusmill._read.raw.numerals import numeral
from corpusmill._read.raw.office_package import is_on, setting

_MOST_ANCESTORS = 20
_LEVELS = 9


class Styles:
    def __init__(self, styles: Element) -> None:
        self._styles = {style.get("styleId", ""): style for style in styles.findall("style")}
        self._known: dict[tuple[str, ...], str | None] = {}

    def setting(self, style: str | None, *path: str) -> str | None:
        """Return what a style says, or else the nearest of those that it is based on."""
        if not style:
            return None
        if (key := (style, *path)) not in self._known:
            found, element = None, self._styles.get(style)
            for _ in range(_MOST_ANCESTORS):
                if element is None or (found := setting(element, *path)) is not None:
                    break
                element = self._styles.get(setting(element, "basedOn") or "")
            self._known[key] = found
        return self._known[key]

    def of_run(self, run: Element | None, name: str) -> str | None:
        own = setting(run, "rPr", name)
        return self.setting(setting(run, "rPr", "rStyle"), "rPr", name) if own is None else own

    def is_hidden(self, run: Element | None, paragraph_style: str | None) -> bool:
        if (own := setting(run, "rPr", "vanish")) is not None:
            return is_on(own)
        # In styles this is a switch, so that two of them undo each other.
        inherited = self.setting(paragraph_style, "rPr", "vanish")
        return is_on(self.of_run(run, "vanish")) != is_on(inherited)


class Lists:
    """Counts the numbered paragraphs, whose numbers the file does not hold."""

    def __init__(self, numbering: Element, styles: Styles) -> None:
        self._styles = styles
        self._lists = {x.get("numId", ""): x for x in numbering.findall("num")}
        self._kinds = {x.get("abstractNumId", ""): x for x in numbering.findall("abstractNum")}
        self._begun: dict[str, tuple[list[int | None], dict[int, Element]]] = {}
        self._counts: dict[str, list[int | None]] = {}  # Lists of one kind go on from each other.

    def label(self, properties: Element | None) -> str:
        """Return the next number, such as "2.1." or "b)", or nothing for a bullet or no list."""
        name, depth = (self._setting(properties, key) for key in ("numId", "ilvl"))
        if name not in self._lists:
            return ""
        counts, levels = self._begun.get(name) or self._begin(name)
        if (level := levels.get(index := _number(depth))) is None:
            return ""
        for above in range(index):
            if counts[above] is None:
                counts[above] = _start(levels.get(above))
        last = counts[index]
        counts[index] = _start(level) if last is None else last + 1
        counts[index + 1 :] = [None] * (_LEVELS - index - 1)
        if setting(level, "numFmt") == "bullet":
            return ""

        def number(found: re.Match[str]) -> str:
            place = int(found[1]) - 1
            form = None if is_on(setting(level, "isLgl")) else setting(levels.get(place), "numFmt")
            return numeral(counts[place] or 0, form or "decimal")

        return re.sub(r"%([1-9])", number, (setting(level, "lvlText") or "")[:60]).strip()

    def _setting(self, properties: Element | None, key: str) -> str:
        own = setting(properties, "numPr", key)
        return own or self._styles.setting(setting(properties, "pStyle"), "pPr", "numPr", key) or ""

    def _begin(self, name: str) -> tuple[list[int | None], dict[int, Element]]:
        own = self._lists[name]
        kind = setting(own, "abstractNumId") or ""
        if style := setting(self._kinds.get(kind), "numStyleLink"):
            linked = self._lists.get(self._styles.setting(style, "pPr", "numPr", "numId") or "")
            kind = setting(linked, "abstractNumId") or kind
        found = [*self._kinds.get(kind, own).findall("lvl")[:_LEVELS], *own.iter("lvl")]
        levels = {index: x for x in found if (index := _number(x.get("ilvl"))) < _LEVELS}
        counts = self._counts.setdefault(kind, [None] * _LEVELS)
        for override in own.findall("lvlOverride"):
            index, start = _number(override.get("ilvl")), setting(override, "startOverride")
            if start and index < _LEVELS:
                counts[index] = _number(start) - 1
        self._begun[name] = counts, levels
        return counts, levels


def _number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() and len(text) < 10 else 0


def _start(level: Element | None) -> int:
    return _number(setting(level, "start"))
