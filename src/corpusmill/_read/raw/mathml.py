"""A page's formula on one line: its TeX if the page has that, or else as Word's are written."""

from selectolax.lexbor import LexborNode

from corpusmill._read.raw.symbols import as_index, as_power, grouped, in_a_row

_DEEPEST = 50
_NOT_SHOWN = ("annotation", "annotation-xml", "mphantom", "-comment")


def formula_of(math: LexborNode) -> str:
    last = math.first_child and math.first_child.last_child
    is_tex = (
        last and last.is_element_node and last.attributes.get("encoding") == "application/x-tex"
    )
    return math.attributes.get("alttext") or (last.text() if last and is_tex else _linear(math, 0))


def _linear(node: LexborNode, depth: int) -> str:
    if depth == _DEEPEST or node.tag in ("mi", "mn", "mo", "ms", "mtext"):
        return node.text()
    if node.is_text_node:
        return node.text_content or ""
    children = [
        child
        for child in node.iter(include_text=True)
        if child.tag not in _NOT_SHOWN and not (child.text_content or "x").isspace()
    ]
    parts = [_linear(child, depth + 1) for child in children]
    match node.tag, parts:
        case "mfrac", [above, below]:
            return f"{grouped(above)}/{grouped(below)}"
        case "msup", [base, power]:
            return base + as_power(power)
        case "msub" | "munder", [base, index]:
            return base + as_index(index)
        case "msubsup" | "munderover", [base, index, power]:
            return base + as_index(index) + as_power(power)
        case "mroot", [base, degree]:
            return f"{as_power(degree)}√{grouped(base)}"
        case "mtable" | "mtr", _:
            return ("; " if node.tag == "mtable" else ", ").join(parts)
    row = in_a_row(parts, [child.tag == "mfrac" for child in children])
    return f"√{grouped(row)}" if node.tag == "msqrt" else row
