"""The pages of the manual: their blocks, and whether the output that they show was printed."""

import re

from support import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
_QUOTED = re.compile(r"(?<!\w)(['\"]).*?\1(?!\w)|«.*?»")
# Numbers, paths, names such as wh_island or news.txt, units and devices follow the data.
_VARYING = re.compile(r".*[\d/_].*|.+\..+|bytes?|[kMGT]B|s|min|h|cpu|cuda|mps")


def blocks_of(page):
    """Return each block's language and text."""
    return _BLOCK.findall((ROOT / page).read_text("utf-8"))


def steps_of(page):
    """Yield each command of a shell block, and each block of other code, with its language."""
    for language, block in blocks_of(page):
        if language == "sh":
            lines = map(str.strip, block.replace("\\\n", " ").splitlines())
            yield from ((language, line) for line in lines if line and not line.startswith("#"))
        elif language not in ("text", "", "csv", "json", "yaml"):  # Output, diagrams and files.
            yield language, block


def output_of(page):
    """Return the lines of output that a page shows."""
    blocks = (block for language, block in blocks_of(page) if language == "text")
    return [line for block in blocks for line in block.splitlines() if line.strip(" …")]


def pattern_of(text):
    """In the manual, … stands for anything within a line."""
    return ".*".join(re.escape(part.strip()) for part in text.split("…"))


def wording(line):
    """Keep the words that are the same for any data, and drop the endings of plurals."""
    words = (word.strip(".,:;()%±") for word in _QUOTED.sub("", line).split())
    return " ".join(word.rstrip("es") for word in words if word and not _VARYING.fullmatch(word))


def unprinted(shown, printed):
    """Return those of the shown lines whose wording no printed line has."""
    wordings = {wording(line) for line in printed.splitlines()}

    def is_printed(line):
        pattern = pattern_of("…".join(map(wording, line.split("…"))))
        return any(re.fullmatch(pattern, other) for other in wordings)

    return [line for line in shown if not is_printed(line)]
