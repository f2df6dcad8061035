"""An article's text, from MediaWiki's markup.

Each step goes through the text once, whatever is left unclosed in it. mwparserfromhell does not:
it needs seconds for a few thousand unclosed tags, and their square for more.
"""

import html
import re
from collections.abc import Callable

from corpusmill._read.raw.extraction import Extracted, Omission
from corpusmill._read.raw.powers import shifted

# These noncharacters mark a heading's line, a text that is set aside, and a dropped template.
_HEADING, _ASIDE, _HOLE = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKS = re.compile(f"[{_HEADING}{_ASIDE}{_HOLE}]")
_SET_ASIDE = re.compile(rf"{_ASIDE}(\d+){_ASIDE}")
# From U+0E00 on are the scripts that have no spaces.
_HOLE_IN_A_SENTENCE = re.compile(rf"\w {_HOLE}[ ,.]|(?<=[^\W\0-\u0dff]){_HOLE}(?=\w)")
_QUOTATION = re.compile(r"\{\{ *+(?:block|c)?quote *+\|", re.IGNORECASE)

_LITERAL_TAGS = "math|chem|ce|nowiki|pre|source|syntaxhighlight"
_UNSEEN_TAGS = (
    "ref|references|gallery|imagemap|timeline|score|graph|mapframe|maplink|table|templatestyles|"
    "templatedata|categorytree|inputbox|section|includeonly|indicator|rt|rp"
)
_BLOCK_TAGS = "br|p|div|li|dd|dt|hr|blockquote|center|poem|h[1-6]|tr"
_INLINE_TAGS = (
    "abbr|b|bdi|bdo|big|caption|cite|code|data|del|dfn|dl|em|font|hiero|i|ins|kbd|mark|noinclude|"
    "ol|onlyinclude|q|rb|rtc|ruby|s|samp|small|span|strike|strong|sub|sup|td|th|time|tt|u|ul|var|"
    f"wbr|{_LITERAL_TAGS}|{_UNSEEN_TAGS}"
)


def _tags(names: str) -> re.Pattern[str]:
    return re.compile(rf"<(/?)({names})(?=[\s/>])[^<>]*+>", re.IGNORECASE)


_LITERAL_TAG, _UNSEEN_TAG, _BLOCK_TAG, _INLINE_TAG = map(
    _tags, (_LITERAL_TAGS, _UNSEEN_TAGS, _BLOCK_TAGS, _INLINE_TAGS)
)
_COMMENT = re.compile(r"<!--(?:[^-]++|-(?!->))*+(?:-->)?")
_BRACES = re.compile(r"(?m:^[:\s]?\{\||^ ?\|\}(?!\}))|\{\{|\}\}")
# These write the very text that they are given.
_PLAIN_TEMPLATE = re.compile(
    r"\{\{ *+(?:formatnum:|(?:nowrap|nobr|small|lang *+\|[\w -]*+) *+\|)([^{}|=]*+)(?:\|R)?\}\}",
    re.IGNORECASE,
)
_VARIANTS = re.compile(r"-\{([^{}]*+)\}-")
_VARIANT = re.compile(r"(?:^|;)\s*+((?:zh|sr|kk|ku|uz|tg|gan|iu|crh|shi)(?:-[a-z]+)?)\s*+:")
_BRACKETS = re.compile(r"\[\[|\]\](?!\](?!\]))")  # A third one closes an [outside link].
_DEEPEST_LINK = 4
# A line of only such links shows nothing. So categories go under any name of their namespace.
_LINE_OF_PREFIXED_LINKS = re.compile(r"(?m)^(?:\[\[[^\W\d]++:[^\s\[\]][^\[\]\n]*+\]\] *+)++$")
# A dump's header lacks the names that a namespace has in the wiki's other script.
_OTHER_SCRIPTS = {"分类", "分類", "文件", "档案", "檔案", "图像", "圖像", "kategorija", "datoteka"}
_MEDIA_FILE = re.compile(r"\.(jpe?g|png|gif|svg|tiff?|webp|og[gva]|webm|wav|pdf)$", re.IGNORECASE)
_LANGUAGE = re.compile(r"[a-z]{2,3}(-[a-z]+)*")
_OUTSIDE_LINK = re.compile(r"\[(?:https?:|ftp:|mailto:|//)[^\s\[\]]*+ *+([^\[\]\n]*+)\]")
_SHIFTED = re.compile(r"<(su[pb])>([^<>]*+)</\1>", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w{1,32};")
# Dropping templates leaves these behind, as in "Paris (; ) is".
_LITTER = re.compile(rf" \([ ,;{_HOLE}]*+\)|\({_HOLE}[ ,;{_HOLE}]*+\)|(?<=\()[ ,;{_HOLE}]+|{_HOLE}")
# A switch has a name in each language, so a line of such words counts, but no __FILE__ in a text.
_SWITCH = re.compile(
    r"(?m)^(?:__[A-Z]++__ *+)++$|__(?:(?:NO|FORCE)?TOC|NOEDITSECTION|(?:NO)?INDEX)__"
)
_QUOTES = re.compile(r"'{2,}")


def article_text(content: bytes, not_text: list[str]) -> Extracted:
    """Drop templates, tables, footnotes, pictures and categories, and the markup of the rest.

    `not_text` has the wiki's names for files and categories, in lower case.
    """
    literals: list[str] = []

    def set_aside(tag: str, inner: str) -> str:
        literals.append(_unescaped(inner) if tag in ("nowiki", "pre") else inner.strip("\n"))
        return f"{_ASIDE}{len(literals) - 1}{_ASIDE}"

    text = _COMMENT.sub("", _MARKS.sub("", content.decode()))
    text = _replace_elements(text, _LITERAL_TAG, set_aside)
    text = _replace_elements(text, _UNSEEN_TAG, lambda tag, inner: "")
    quotations = len(_QUOTATION.findall(text))
    text = _without_braces(_PLAIN_TEMPLATE.sub(r"\1", text))
    text = _VARIANTS.sub(_variant, text)
    text = _without_links(_LINE_OF_PREFIXED_LINKS.sub("", text), {*not_text, *_OTHER_SCRIPTS})
    text = _OUTSIDE_LINK.sub(r"\1", text)
    holes = quotations + len(_HOLE_IN_A_SENTENCE.findall(text))
    lines = map(_without_emphasis, _SWITCH.sub("", text).splitlines())
    text = "\n".join(_without_line_markup(_LITTER.sub("", line)) for line in lines)
    text = _SHIFTED.sub(lambda x: shifted(_unescaped(x[2]), x[1].lower()) or x[2], text)
    text = _LITTER.sub("", _INLINE_TAG.sub("", _BLOCK_TAG.sub("\n", text)))
    text = _SET_ASIDE.sub(lambda x: literals[int(x[1])], _in_sections(_unescaped(text)))
    omission = Omission("unexpanded-template", "a sentence lacks what a template writes", holes)
    return Extracted({"text": text.strip()}, [omission] if holes else [])


def _unescaped(text: str) -> str:
    return _ENTITY.sub(lambda entity: _MARKS.sub("", html.unescape(entity[0])), text)


def _replace_elements(text: str, tags: re.Pattern[str], by: Callable[[str, str], str]) -> str:
    """Replace each element, given its tag and content. An unclosed footnote ends with its line."""
    found = list(tags.finditer(text))
    # By a tag's index, this is the next tag of the same name that is no <empty/> one.
    following: dict[int, re.Match[str] | None] = {}
    nearest: dict[str, re.Match[str]] = {}
    for at, tag in reversed(list(enumerate(found))):
        if not tag[0].endswith("/>"):
            following[at], nearest[tag[2].lower()] = nearest.get(tag[2].lower()), tag
    parts: list[str] = []
    position = 0
    for at, tag in enumerate(found):
        if tag.start() < position or tag[1] or at not in following:
            continue
        name, after = tag[2].lower(), following[at]
        if after and after[1]:
            parts += (text[position : tag.start()], by(name, text[tag.end() : after.start()]))
            position = after.end()
        elif name == "ref":
            parts.append(text[position : tag.start()])
            limit = after.start() if after else len(text)
            position = end if (end := text.find("\n", tag.end(), limit)) >= 0 else limit
    return "".join([*parts, text[position:]])


def _without_braces(text: str) -> str:
    """Drop {{templates}} and {| tables |}, which nest. One that is never closed stays."""
    opened: list[re.Match[str]] = []
    dropped: list[tuple[int, int]] = []
    for brace in _BRACES.finditer(text):
        if "{" in brace[0]:
            opened.append(brace)
        elif opened and ("|" in brace[0]) == ("|" in opened[-1][0]):
            start = opened.pop().start()
            while dropped and dropped[-1][0] > start:
                dropped.pop()
            dropped.append((start, brace.end()))
    borders = [0, *(border for span in dropped for border in span), len(text)]
    return _HOLE.join(text[a:b] for a, b in zip(borders[::2], borders[1::2], strict=True))


def _variant(found: re.Match[str]) -> str:
    """Wikis with two scripts write -{as it is}-, -{zh-hans:one;zh-hant:other}- and -{H|a rule}-."""
    flags, bar, rest = found[1].partition("|")
    if not bar or not re.fullmatch(r"[-\sA-Za-z;]*", flags):
        flags, rest = "", found[1]
    if {"H", "T", "-"} & {flag.strip() for flag in flags.split(";")}:
        return ""
    before, *named = _VARIANT.split(rest)
    if before.strip() or not named:
        return rest
    texts = dict(zip(named[::2], named[1::2], strict=True))
    return (texts.get("zh-hans") or texts.get("zh-cn") or named[1]).strip().removesuffix(";")


def _without_links(text: str, not_text: set[str]) -> str:
    """Put its words in place of each [[link]]. A picture's caption may hold further links."""
    parts: list[str] = []
    opened: list[int] = []
    position = 0
    for bracket in _BRACKETS.finditer(text):
        parts.append(text[position : bracket.start()])
        position = bracket.end()
        if bracket[0] == "[[":
            opened = [*opened[-_DEEPEST_LINK:], len(parts)]
            parts.append("[[")
        elif opened:
            start = opened.pop()
            parts[start:] = [_link_text("".join(parts[start + 1 :]), not_text)]
        else:
            parts.append("]]")
    return "".join([*parts, text[position:]])


def _link_text(link: str, not_text: set[str]) -> str:
    target, bar, label = link.partition("|")
    if "\n" in target:
        return f"[[{link}]]"
    prefix, colon, _ = target.partition(":")
    is_other_language = not bar and _LANGUAGE.fullmatch(prefix)
    is_picture = prefix and _MEDIA_FILE.search(target.rstrip())
    if colon and (prefix.strip().lower() in not_text or is_other_language or is_picture):
        return ""
    return label or target.lstrip(":")


def _without_emphasis(line: str) -> str:
    """Two apostrophes mark italics and three bold. Where both are left open, as in l'''eau'',
    MediaWiki shows one: after a single letter if it can, and else after a word.
    """
    if not (runs := list(_QUOTES.finditer(line))):
        return line
    shown = {run.start(): "'" * (len(run[0]) == 4) + "'" * (len(run[0]) - 5) for run in runs}
    bold = [run for run in runs if len(run[0]) > 2]
    if len(bold) % 2 and sum(len(run[0]) not in (3, 4) for run in runs) % 2:

        def unlikeliness(run: re.Match[str]) -> int:
            before = f"  {line[max(0, run.start() - 2) : run.start()]}"
            return 2 if before[-1] == " " else int(before[-2] != " ")

        if plain := [run for run in bold if len(run[0]) < 5]:
            shown[min(plain, key=unlikeliness).start()] += "'"
    return _QUOTES.sub(lambda run: shown[run.start()], line)


def _without_line_markup(line: str) -> str:
    line = line.rstrip()
    if level := min(len(line) - len(line.lstrip("=")), len(line) - len(line.rstrip("=")), 6):
        return f"{_HEADING}{level}{line[level:-level].strip()}"
    return line.lstrip("*#:;")


def _in_sections(text: str) -> str:
    """Put a blank line before each heading, and drop the sections that have no text left."""
    kept: list[str] = []
    for line in reversed(text.split("\n")):
        line = " ".join(line.split())
        if not line.startswith(_HEADING):
            kept += [line] * any(map(str.isalnum, line))
        elif line[2:] and kept and not (kept[-1][0] == _HEADING and kept[-1][1] <= line[1]):
            kept.append(line)
    lines = (f"\n{line[2:]}" if line.startswith(_HEADING) else line for line in reversed(kept))
    return "\n".join(lines).replace(_HEADING, "")
