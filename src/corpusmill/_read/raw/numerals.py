"""The numbers of a list's items, in letters or Roman numerals. The forms have Word's names."""

_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}
_ALPHABETS = {
    "Letter": "abcdefghijklmnopqrstuvwxyz",
    "russian": "абвгдежзиклмнопрстуфхцчшщыэюя",
}


def numeral(number: int, form: str) -> str:
    """Write a number as a list of this form does. Any other form gets digits."""
    if form == "none":
        return ""
    text = f"{number:02}" if form == "decimalZero" else str(number)
    if form.endswith("Roman") and 0 < number < 4000:
        text = ""
        for value, letters in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    for name, letters in _ALPHABETS.items():
        if name in form and 0 < number < 200:
            rounds, place = divmod(number - 1, len(letters))
            text = letters[place] * (rounds + 1)
    return text.upper() if "upper" in form.lower() else text
