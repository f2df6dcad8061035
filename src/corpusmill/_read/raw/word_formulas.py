"""Word's formulas on one line, much as Word itself writes them there: (a+b)/2, x², √(x+1)."""

from collections.abc import Callable
from xml.etree.ElementTree import Element

from corpusmill._read.raw.symbols import as_index, as_power, grouped


def formula_text(element: Element, text_of: Callable[[Element], str]) -> str:
    """Write one element of a formula. `text_of` gives the text of an element's content."""
    kind = element.tag.removeprefix("m:")

    def parts(name: str, parent: Element = element) -> list[str]:
        return [text_of(child) for child in parent if child.tag == f"m:{name}"]

    def part(name: str) -> str:
        return "".join(parts(name))

    def sign(name: str, usual: str) -> str:
        properties = next((x for x in element if x.tag == f"m:{kind}Pr"), ())
        return next((x.get("val", "") for x in properties if x.tag == f"m:{name}"), usual)[:5]

    def scripts() -> str:
        return as_index(part("sub")) + as_power(part("sup"))

    match kind:
        case "f":
            line = "¦" if sign("type", "") == "noBar" else "/"
            return f"{grouped(part('num'))}{line}{grouped(part('den'))}"
        case "sSup" | "sSub" | "sSubSup":
            return part("e") + scripts()
        case "sPre":
            return scripts() + part("e")
        case "nary":
            return f"{sign('chr', '∫')}{scripts()} {part('e')}"
        case "rad":
            return f"{as_power(part('deg'))}√{grouped(part('e'))}"
        case "d":
            return sign("begChr", "(") + sign("sepChr", "|").join(parts("e")) + sign("endChr", ")")
        case "func":
            argument = part("e").lstrip("\u2061")  # This sign is invisible.
            return (
                part("fName").replace("\u2061", "")
                + " " * (not argument.startswith("("))
                + argument
            )
        case "limLow":
            return part("e") + as_index(part("lim"))
        case "limUpp":
            return part("e") + as_power(part("lim"))
        case "acc":
            return grouped(part("e")) + sign("chr", "\u0302")
        case "bar":
            return grouped(part("e")) + ("\u0305" if sign("pos", "") == "top" else "\u0332")
        case "m":
            return "; ".join(", ".join(parts("e", row)) for row in element if row.tag == "m:mr")
        case "eqArr":
            return "; ".join(parts("e")).replace("&", "")
        case "oMathPara":
            return "\n".join(parts("oMath"))
        case "phant" if sign("show", "1") in ("0", "off", "false"):
            return ""
    return text_of(element)
