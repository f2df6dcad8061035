"""Characters that documents draw by other means: with a font of symbols, or by raising digits."""

_UNKNOWN = "\ufffd"
# These are the codes from 0x20 and from 0xA0. Its mu nearly always stands for micro.
_SYMBOL = (
    " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_"
    "‾αβχδεφγηιϕκλµνοπθρστυϖωξψζ{|}∼"
).ljust(0x80, _UNKNOWN) + (
    "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓"
    f"◊⟨®©™∑⎛⎜⎝⎡⎢⎣⎧⎨⎩⎪{_UNKNOWN}⟩∫⌠⎮⌡⎞⎟⎠⎤⎥⎦⎫⎬⎭"
)
# These are the bullets, boxes, faces and arrows that Word offers, or types by itself.
_WINGDINGS = dict(zip(" JKLlnoquvx§¨Øßàáâçèóûüýþ", " ☺😐☹●■□❑◆❖☒▪☐➢←→↑↓←→⇔✗✓☒☑", strict=True))
_FONTS = {
    "symbol": {chr(code): x for code, x in enumerate(_SYMBOL, start=0x20) if x != _UNKNOWN},
    "wingdings": _WINGDINGS,
}
_RAISED = dict(zip("0123456789+-−–=()∘′", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾°′", strict=True))


def symbol(font: str, code: int) -> str:
    """Return what a font of symbols draws for a code, which may be moved to 0xF000, or nothing."""
    name = font.rpartition("+")[2].lower().removesuffix("mt").removesuffix("-regular")
    return _FONTS.get(name, {}).get(chr(code & 0xFF), "") if code >> 8 in (0, 0xF0) else ""


def raised(text: str) -> str | None:
    """Return ⁻³ for -3, or None for a text that is no such number."""
    return "".join(map(_RAISED.__getitem__, text)) if _RAISED.keys() >= set(text) else None


def as_power(text: str) -> str:
    """Write a raised text so that it joins nothing before it: ³, ^n or ^(n+1)."""
    return raised(text) or f"^{grouped(text)}" if text else ""


def grouped(text: str) -> str:
    """Put a part of a formula in brackets, unless it is one number or sign."""
    return text if len(text) < 2 or text.isdecimal() else f"({text})"


def as_index(text: str) -> str:
    return f"_{grouped(text)}" if text else ""


def in_a_row(parts: list[str], are_fractions: list[bool]) -> str:
    """Join the parts of a formula. A fraction that touches another term gets brackets: 2(1/2)x."""
    row = list(parts)
    for at in (at for at, is_fraction in enumerate(are_fractions) if is_fraction):
        before, after = "".join(parts[at - 1 : at])[-1:], "".join(parts[at + 1 : at + 2])[:1]
        if before.isalnum() or after.isalnum() or after == "(":
            row[at] = f"({parts[at]})"
    return "".join(row)
