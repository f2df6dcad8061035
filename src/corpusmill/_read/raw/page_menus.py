"""Telling a page's own text from the menus around it.

Whole lines are kept or left out, so no sentence loses a word. A line's *prose* is its text outside
links, if that is about a sentence long. In doubt a line is kept, and an element that holds most of
the page's text is no menu, whatever it is called.

Resiliparse and Trafilatura do this job too. The first drops lone characters, shallow lists and
misnamed wrappers, with no option against it, and the second is what we must be faster than.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, groupby

from corpusmill._read.raw.page_lines import Box, Layout, Line

_PROSE = 60  # This counts bytes, of which Chinese has about as many in a sentence as English.
_SMALL_PRINT = 200  # A footer of this size is one even on a page with less text.
_MENU_LINES = 3
_HEADINGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
# Their names tell of their content, as with a table's header or a section on cookies.
_NEVER_BY_NAME = {"tr", "th", "dt", "dd", "pre", "blockquote", *_HEADINGS}

# These are the kinds of element, and when one is left out.
_MENU = "always"
_NOTICE = "unless it is prose in an article"
_EDGE = "outside an article, or if it is links"
_WIDGET = "if it is links"
_ARTICLE = "never"


def _each(kind: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), kind)


_BY_TAG = (
    _each(_MENU, "nav search dialog")
    | _each(_EDGE, "aside footer header form")
    | _each(_ARTICLE, "main article")
)
_BY_ROLE = (
    _each(_MENU, "navigation search menu menubar dialog alertdialog toolbar")
    | _each(_EDGE, "banner contentinfo complementary")
    | _each(_ARTICLE, "main article")
)
# Of the words in a class or an id, the first in this order counts.
_BY_WORD = (
    _each(_NOTICE, "nav navbar navigation navheader navfooter navbox breadcrumb breadcrumbs")
    | _each(_NOTICE, "pagination pager advert advertisement ads adsense newsletter sharedaddy")
    | _each(_NOTICE, "popup modal relatedposts respond")
    | _each(_EDGE, "header masthead footer sidebar topbar cookie cookies consent copyright")
    | _each(_WIDGET, "menu toolbar ad banner promo sponsor share sharing social related tags")
    | _each(_WIDGET, "recommended subscribe signup login")
)
# A class such as "has-sidebar" or "tag-social" says nothing of what the element is.
_ABOUT_OTHERS = re.compile(
    r"(?<!\S)((has|with|without|no|tag|category|is)[-_]|content-sidebar|sidebar-content-wrap)\S*"
)
# Such a header is of a part of the text, and not of the site.
_OF_A_PART = re.compile(r"(card|entry|post|article|section|accordion|panel|faq)[-_]+header")
_WORD = re.compile(r"[A-Z]?[a-z]+")
_LETTER = re.compile(r"[^\W\d_]")


def prose_of(line: Line) -> int:
    size = len(line.unlinked.encode())
    return size if size >= _PROSE else 0


class _Sums:
    """Adds up a number of each line, for any box at once."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self._before = [0, *accumulate(numbers)]

    def __call__(self, box: Box) -> int:
        return self._before[box.stop] - self._before[box.start]

    def is_mostly_in(self, box: Box) -> bool:
        return 2 * self(box) > self._before[-1]


def own_lines(layout: Layout) -> list[bool]:
    """Tell for each line whether it is the page's own text."""
    lines = layout.lines
    sizes = [len(line.unlinked.encode()) for line in lines]
    unlinked, prose = _Sums(sizes), _Sums(size * (size >= _PROSE) for size in sizes)
    whole = _Sums(len(line.text.encode()) for line in lines)
    titles = _Sums(line.tag == "h1" and not _is_link(line) for line in lines)
    is_kept, in_article = [True] * len(lines), [False] * len(lines)
    marked = [(x, kind) for x in layout.boxes[1:] if x.start < x.stop and (kind := _kind_of(x))]
    main = next((x for x, kind in marked if kind == _ARTICLE and unlinked.is_mostly_in(x)), None)
    dropped_to = marked_to = article_to = 0
    for box, kind in marked:
        start, stop = box.start, box.stop
        if start < dropped_to:
            continue
        if kind == _ARTICLE:
            marked_to = max(marked_to, stop)
            if box.tag == "article" and start >= article_to:
                in_article[start:stop], article_to = [True] * (stop - start), stop
            continue
        is_links = 3 * unlinked(box) < 2 * whole(box)
        before = any(sizes[at] >= _PROSE and is_kept[at] for at in range(max(0, start - 2), start))
        is_amid_prose = before and any(size >= _PROSE for size in sizes[stop : stop + 2])
        # A class word is a weaker sign than a tag, and prose on both sides outweighs it.
        is_inside = start < marked_to or (
            is_amid_prose and kind == _EDGE and box.tag not in _BY_TAG
        )
        goes = {
            _MENU: True,
            _NOTICE: not is_inside or 2 * prose(box) < whole(box),
            _EDGE: not titles(box) and (not is_inside or is_links),
            _WIDGET: not titles(box) and is_links,
        }[kind]
        holds_most = prose.is_mostly_in(box) or unlinked.is_mostly_in(box)
        is_small_print = unlinked(box) < _SMALL_PRINT and box.tag in ("nav", "footer", "aside")
        holds_main = main and start <= main.start and main.stop <= stop
        if goes and not holds_main and (is_small_print or not holds_most):
            is_kept[start:stop], dropped_to = [False] * (stop - start), stop

    with_prose = [at for at, size in enumerate(sizes) if size >= _PROSE and is_kept[at]]
    for at in (*_in_lists_of_links(lines, with_prose, main), *_at_ends(lines, with_prose, main)):
        is_kept[at] &= in_article[at]
    return is_kept


def _kind_of(box: Box) -> str:
    kind, values = _BY_TAG.get(box.tag, ""), box.node.attributes
    if box.tag == "footer" and box.node.parent and box.node.parent.tag in ("blockquote", "figure"):
        return ""
    if not values or kind in (_ARTICLE, _MENU):
        return kind
    if (values.get("role") or "").startswith("doc-") and box.tag == "aside":  # It is a note.
        return ""
    if by_role := _BY_ROLE.get(values.get("role") or ""):
        return by_role
    if box.tag in _NEVER_BY_NAME:
        return kind
    classes, name = values.get("class") or "", values.get("id") or ""
    if box.tag == "section" or "sect" in classes:  # A section's id is made of its title.
        name = ""
    names = f"{classes} {name}"[:500]
    return "" if "header" in names and _OF_A_PART.search(names) else _kind_by_name(names) or kind


@lru_cache(4096)
def _kind_by_name(names: str) -> str:
    words = {word.lower() for word in _WORD.findall(_ABOUT_OTHERS.sub("", names))}
    kinds = {_BY_WORD.get(word) for word in words}
    return next((kind for kind in (_NOTICE, _EDGE, _WIDGET) if kind in kinds), "")


def _is_link(line: Line) -> bool:
    return line.unlinked != line.text and not _LETTER.search(line.unlinked)


def _in_lists_of_links(lines: list[Line], with_prose: list[int], main: Box | None) -> Iterable[int]:
    """Such a list is a menu, unless prose follows it, and prose or a marked main part leads to it.

    Paragraphs, headings and the cells of a row are text even if they are links.
    """
    after_prose = {at + 1 for at in with_prose[:-1]}
    last = max((at for at in with_prose if main and at < main.stop), default=0)
    are_entries = (
        _is_link(line) and line.tag not in ("p", "pre", "td", "th") and line.tag not in _HEADINGS
        for line in lines
    )
    at = 0
    for is_entry, run in groupby(are_entries):
        count = len(list(run))
        is_in_text = at in after_prose or (main and main.start <= at < last)
        if is_entry and count >= _MENU_LINES and not is_in_text:
            yield from range(at, at + count)
        at += count


def _at_ends(lines: list[Line], with_prose: list[int], main: Box | None) -> Iterable[int]:
    """Beyond the first and the last prose, links go. Around a <main>, all lines do.

    The headings before it stay, since a title often stands outside.
    """
    if not (ends := with_prose + ([main.start, main.stop - 1] if main else [])):
        return
    first, last = min(ends), max(ends)
    headings = [at for at in range(first) if lines[at].tag in _HEADINGS]
    titles = {at for at in headings if at == headings[-1] or not _is_link(lines[at])}
    for at in (*range(first), *range(last + 1, len(lines))):
        if at not in titles and ((main and main.tag != "article") or _is_link(lines[at])):
            yield at
