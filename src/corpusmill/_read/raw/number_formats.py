"""How Excel shows a value under a number format, such as `#,##0.00 "kg"` or `d mmm yyyy`.

A file does not say in which language it is looked at, so separators and names are English.
A date whose form depends on that language, or on another calendar, is written as 2024-05-31.
"""

import datetime
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

ISO_DATE = "yyyy-mm-dd"
_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|General|AM/PM|A/P|E[+-]|y+|m+|d+|h+|s+|.', re.I | re.S | re.A
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=) ?(-?\d+\.?\d*)\]")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISONS |= {"=": operator.eq, "<>": operator.ne}
_TIME_CODE = re.compile(r"[ymdhs]+|\[(h+|m+|s+)\]", re.I | re.A)
# These match the tag of a language other than English, and the codes of other calendars.
_OTHER_LANGUAGE = re.compile(r"\[\$[^-\]]*-(?!\w{0,2}09\]|en\b).*\]", re.I)
_OTHER_CALENDAR = re.compile(r"[gb]|\[\$-(F800|x-sysdate)\]|\[DBNum\d\]", re.I)
_DIGITS = ("0", "#", "?")
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_LONGEST_FORMAT = 255
_EXACT = Context(prec=2000, rounding=ROUND_HALF_UP)  # This holds any float, however it is scaled.

_Tokens = list[str]


class _Section(NamedTuple):
    tokens: _Tokens
    condition: re.Match[str] | None


def as_shown(value: float | str, number_format: str, is_1904: bool = False) -> str:
    """Return 06100 for 6100 as `00000`, and 26% for 0.256 as `0%`."""
    sections = _sections(number_format if len(number_format) <= _LONGEST_FORMAT else "General")
    if isinstance(value, str):
        if len(sections) < 4 and "@" not in sections[-1].tokens:
            return value
        return "".join(value if x == "@" else _literal(x) for x in sections[-1].tokens)
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    tokens, sign = _section_for(number, sections)
    if any(map(_TIME_CODE.fullmatch, tokens)):
        return _time(number, tokens, is_1904) or _general(number)
    text = _number(abs(number), tokens).strip()
    is_zero = any(x in _DIGITS for x in tokens) and not re.search("[1-9]", text)
    return sign * bool(text and not is_zero) + text


@lru_cache(1000)
def _sections(number_format: str) -> list[_Section]:
    parts: list[_Tokens] = [[]]
    for token in _TOKEN.findall(number_format or "General"):
        if token == ";":
            parts.append([])
        else:
            parts[-1].append(token)
    return [_Section(x, next(filter(None, map(_CONDITION.fullmatch, x)), None)) for x in parts[:4]]


def _section_for(number: Decimal, sections: list[_Section]) -> tuple[_Tokens, str]:
    """The sections are for positive numbers, negative ones and zero, unless they say otherwise."""
    sections = [x for x in sections[:3] if "@" not in x.tokens] or _sections("General")
    sign = "-" * (number < 0)
    if not any(section.condition for section in sections):
        if number < 0 and sections[1:]:
            return sections[1].tokens, ""
        return sections[2 if number == 0 and sections[2:] else 0].tokens, sign
    for place, (tokens, found) in enumerate(sections):
        if found and _COMPARISONS[found[1]](number, Decimal(found[2])):
            return tokens, "" if found[1][0] == "<" and Decimal(found[2]) <= 0 else sign
        if not found and place == 1 and sections[2:]:
            if number < 0:
                return tokens, ""
        elif not found:
            return tokens, sign
    return ["General"], sign


def _literal(token: str) -> str:
    """Padding to line up a column is left out."""
    if len(token) < 2:
        return token
    if token[0] == "[":
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)


def _general(number: Decimal) -> str:
    if number and not -10 < number.adjusted() < 21:
        return f"{number.normalize():E}"
    return f"{number.normalize(_EXACT):f}"


def _number(number: Decimal, tokens: _Tokens) -> str:
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(_general(number) if x.lower() == "general" else _literal(x) for x in tokens)
    number = number.scaleb(2 * tokens.count("%"), _EXACT)
    if "/" in tokens[places[0] :] and (text := _fraction(number, tokens, places[0])):
        return text
    mark = next((index for index, x in enumerate(tokens) if x.upper() in ("E+", "E-")), None)
    if mark is None:
        return _decimal(number, tokens)
    whole, decimals = _around_point(tokens[:mark])
    step, count = max(_count(whole), 1), _count(decimals)
    power = number.adjusted() // step * step if number else 0
    if _rounded(number.scaleb(-power, _EXACT), count) >= 10**step:
        power += step
    sign = "-" if power < 0 else tokens[mark][1].strip("-")
    exponent = tokens[mark][0] + sign + _whole(str(abs(power)), tokens[mark + 1 :])
    return _decimal(number.scaleb(-power, _EXACT), tokens[:mark]) + exponent


def _count(tokens: _Tokens) -> int:
    return sum(token in _DIGITS for token in tokens)


def _around_point(tokens: _Tokens) -> tuple[_Tokens, _Tokens]:
    point = tokens.index(".") if "." in tokens else len(tokens)
    return tokens[:point], tokens[point:]


def _rounded(number: Decimal, decimals: int) -> Decimal:
    return number.quantize(Decimal(1).scaleb(-decimals), context=_EXACT)


def _decimal(number: Decimal, tokens: _Tokens) -> str:
    """A comma between digits sets off the thousands, and one after them divides by a thousand."""
    kept: _Tokens = []
    is_grouped = False
    for index, token in enumerate(tokens):
        if token != "," or not kept or kept[-1] not in _DIGITS:
            kept.append(token)
        elif _count(tokens[index + 1 : index + 2]):
            is_grouped = True
        else:
            number = number.scaleb(-3, _EXACT)
    whole, decimals = _around_point(kept)
    before, _, after = f"{_rounded(number, _count(decimals)):f}".partition(".")
    digits = iter(after.rstrip("0"))
    rest = (next(digits, x.strip("#?")) if x in _DIGITS else _literal(x) for x in decimals)
    return _whole(before.lstrip("0"), whole, is_grouped) + "".join(rest)


def _whole(digits: str, tokens: _Tokens, is_grouped: bool = False) -> str:
    """Fill the places from the right. The first takes all the digits that are left."""
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    texts = ["" if token in _DIGITS else _literal(token) for token in tokens]
    if not places:
        return "".join(texts) + digits
    digits = digits.zfill(_count(tokens[tokens.index("0") :]) if "0" in tokens else 0)
    for power, digit in enumerate(reversed(digits)):
        place = places[max(len(places) - 1 - power, 0)]
        texts[place] = digit + "," * (is_grouped and power > 0 and power % 3 == 0) + texts[place]
    return "".join(texts)


def _fraction(number: Decimal, tokens: _Tokens, start: int) -> str:
    """Return 1 1/2 for `# ?/?`, or nothing if the slash is no fraction's."""
    codes = "".join(x if len(x) == 1 else " " for x in tokens)
    found = re.compile(r"([#0?,]+ +)?[#0?]+ *\/ *([1-9]\d*|[#0?]+)").match(codes, start)
    if not found:
        return ""
    whole, part = divmod(Fraction(number), 1) if found[1] else (0, Fraction(number))
    if found[2][0] in _DIGITS:
        above, below = part.limit_denominator(10 ** len(found[2]) - 1).as_integer_ratio()
    else:
        above, below = int(part * int(found[2]) + Fraction(1, 2)), int(found[2])
    if found[1] and above in (0, below):
        text = str(whole + bool(above))
    else:
        text = f"{whole or ''} {above}/{below}".lstrip()
    return "".join([*map(_literal, tokens[:start]), text, *map(_literal, tokens[found.end() :])])


def _time(number: Decimal, tokens: _Tokens, is_1904: bool) -> str:
    """Return a date, a time or a duration, or nothing for a number that is none."""
    if not 0 <= number < 2_950_000:
        return ""
    codes = [token.lower() for token in tokens]
    has_names = any(re.fullmatch("mmm+|ddd+", code) for code in codes)
    is_foreign = has_names and any(map(_OTHER_LANGUAGE.fullmatch, tokens))
    if is_foreign or any(map(_OTHER_CALENDAR.fullmatch, tokens)) or "aaa" in "".join(codes):
        has_time = any(code[0] == "h" for code in codes)
        return _time(number, _TOKEN.findall(ISO_DATE + " hh:mm" * has_time), is_1904)
    decimals = min(codes.count("0"), 3)
    seconds = _rounded(number * 86400, decimals)
    # Excel counts a 29 February 1900, which there was not.
    epoch = (1904, 1, 1) if is_1904 else (1899, 12, 31 if number < 60 else 30)
    moment = datetime.datetime(*epoch) + datetime.timedelta(seconds=int(seconds))
    hour = (moment.hour + 11) % 12 + 1 if {"am/pm", "a/p"} & set(codes) else moment.hour
    half = "AM" if moment.hour < 12 else "PM"
    month, day = _MONTHS.split()[moment.month - 1], _DAYS.split()[moment.weekday()]
    names = {"mmm": month[:3], "mmmm": month, "mmmmm": month[0], "ddd": day[:3], "dddd": day}
    names |= {"am/pm": half, "a/p": half[0], "e": str(moment.year)}
    numbers = {"m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    units = [(i, code.strip("[")[0]) for i, code in enumerate(codes) if _TIME_CODE.fullmatch(code)]
    # An m stands for minutes after hours or before seconds.
    minutes = {b[0] for a, b in pairwise(units) if a[1] + b[1] == "hm"}
    minutes |= {a[0] for a, b in pairwise(units) if a[1] + b[1] == "ms"}
    fraction, texts = iter(f"{seconds:f}".partition(".")[2]), []
    for index, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        if code in names:
            texts.append(names[code])
        elif not _TIME_CODE.fullmatch(code):
            texts.append(next(fraction, "0") if code == "0" else _literal(token))
        elif code[0] == "[":
            length = {"h": 3600, "m": 60, "s": 1}[code[1]]
            texts.append(str(int(seconds) // length).zfill(len(code) - 2))
        elif code[0] == "y":
            texts.append(str(moment.year)[2 if len(code) < 3 else 0 :])
        else:
            value = moment.minute if index in minutes else numbers[code[0]]
            texts.append(str(value).zfill(min(len(code), 2)))
    return "".join(texts).strip()
