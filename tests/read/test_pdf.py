"""A PDF gives what a person reads in it."""

import pytest
from office_files import pdf, picture, typed
from support import refusal

HEBREW = dict(zip("abcd", "שלום", strict=True))
VERSES = [
    "The ferry left the quay at dawn and",
    "crossed the sound before the wind",
    "had risen, so the crew could sleep",
    "until the lighthouse came in sight",
    "and the gulls woke them, one by one,",
    "to the smell of the harbour's bread.",
]


def test_a_scanned_pdf_is_counted_under_that_reason(read):
    assert "OCR" in refusal(read, "all/scan.pdf", pdf([""]))
    assert read("all/typed.pdf", pdf(["One.", "", "Two."])) == read("all") == ["One.\n\nTwo."]
    assert read.report["skipped"] == {"scanned-pdf": 1}


def test_scans_are_judged_page_by_page(read):
    pages = [
        [typed("Minutes of the meeting.")],
        [picture()],
        [],
        [picture(), typed("4", y=30)],
        [picture(), typed("Found by OCR.", mode=3)],
        [picture(), typed("A bear sat under the old oak.")],
        [picture(50, 50), typed("A logo.")],
    ]
    expected = "Minutes of the meeting.|Found by OCR.|A bear sat under the old oak.|A logo."
    assert read("a.pdf", pdf(pages)) == [expected.replace("|", "\n\n")]
    assert read.report["omitted"] == {"scanned-page": 2}
    assert "pages 2, 4" in read.report["omissions"][0]["detail"]


@pytest.mark.parametrize(("count", "y"), [(1, 20), (3, 20), (3, 400)])
def test_a_stamp_on_a_scan_is_no_text(read, count, y):
    stamps = [typed(f"Digitised by the county's library, sheet {x}", y=y) for x in range(count)]
    assert "OCR" in refusal(read, "a.pdf", pdf([[picture(), stamp] for stamp in stamps]))


@pytest.mark.parametrize(
    "margins",
    [
        lambda n: [typed("Island Days", y=800), typed(str(n + 6), y=40)],
        lambda n: [typed(f"Page {n} of 6", y=40)],
        lambda n: [typed(["i", "ii", "iii", "iv", "v", "vi"][n - 1], y=120)],
        lambda n: [typed("Island Days" if n % 2 else "A Memoir", y=800)],
        lambda n: [typed("ABCDEF"[n - 1] * 5, y=800), typed(str(n), x=500, y=800)],
        lambda n: [typed(f"Harbour Press\nDraft, sheet {n}", y=60)],
    ],
)
@pytest.mark.parametrize("is_turned", [False, True])
def test_running_lines_go_and_the_sentence_goes_on(read, margins, is_turned):
    turn = ["0 0.7 -0.7 0 595 0 cm"] * is_turned
    pages = [[*turn, typed(x, y=500), *margins(n)] for n, x in enumerate(VERSES, start=1)]
    assert read("a.pdf", pdf(pages, rotate=90 * is_turned)) == ["\n".join(VERSES)]
    assert read.report["omitted"]["running-line"] in (6, 12)


@pytest.mark.parametrize(
    "page",
    [
        lambda n, x: [typed(f"Sonnet {n}", y=790, size=16), typed(x)],
        lambda n, x: [typed(x), typed(f"{n} A note on {x[:9].strip()}", y=60, size=8)],
        lambda n, x: [typed(f"{x}\nand\nso\non\n{n * n}", y=120)],
        lambda n, x: [typed("All\nof\nthis\nis the same", y=800), typed(x, y=400)],
    ],
)
def test_headings_footnotes_and_repeated_text_stay(read, page):
    read("a.pdf", pdf([page(n, x) for n, x in enumerate(VERSES, start=1)]))
    assert not read.report["omitted"]


def test_a_heading_that_begins_a_few_pages_stays(read):
    pages = [[typed(verse, y=500)] for verse in VERSES * 2]
    for page in pages[3:6]:
        page.insert(0, typed("Example", y=760))
    assert read("a.pdf", pdf(pages))[0].count("Example") == 3


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("A far-off isle, a far-\noff light and a har-\nbour.", "a far-off light and a harbour."),
        ("The sea. A way. A seaway, and the sea-\nway again.", "the seaway again."),
        ("The Baltic-\nNordic route of 1990-\n1995.", "Baltic-Nordic route of 1990-1995."),
        ("The deep sea has deep-\nsea fish.", "deep-sea fish."),
        ("A word is bro-\nken, and broken in two with-\nout a hyphen, with no way out.", "without"),
        ("Wind -\nand rain", "Wind -\nand rain"),
    ],
)
def test_a_hyphen_at_a_lines_end_stays_if_it_is_the_words_own(read, lines, expected):
    assert expected in read("a.pdf", pdf([[typed(lines)]]))[0]


def test_a_hyphen_that_its_font_calls_soft_is_still_seen(read):
    content = pdf([[typed("A far_off isle")]], characters={"_": "\xad"})
    assert read("a.pdf", content) == ["A far-off isle"]


def test_a_word_that_is_broken_across_pages(read):
    pages = [[typed(x), typed(str(n), y=40)] for n, x in enumerate(["In the har-", "bour."], 1)]
    assert read("a.pdf", pdf(pages)) == ["In the harbour."]


def test_an_accent_joins_the_letter_that_it_is_drawn_over(read):
    accents = [("¨", 0, 2), ("¸", 3, 0), ("B", 7, 0), ("´", 11, 0)]
    drawn = [typed("Uc cay ga dI `x` a^b")]
    drawn += [typed(sign, x=50 + 6 * place, y=700 + rise) for sign, place, rise in accents]
    content = pdf([drawn], characters={"B": "˘", "I": "ı"})
    assert read("a.pdf", content) == ["Üc çay ğa dí `x` a^b"]


@pytest.mark.parametrize(
    ("shown", "characters", "expected"),
    [
        ("mLk", {"k": "ك", "L": "لا", "m": "م"}, "كلام"),
        ("mLk", {"k": "ك", "L": "\ufefc", "m": "م"}, "كلام"),
        ("mLk F", {"F": "في", "k": "ك", "L": "لا", "m": "م"}, "في كلام"),
        (".ba (dcba) PC 3.5 dcba", HEBREW, "שלום PC 3.5 (שלום) של."),
        (".ba )dcba( 50% dcba", HEBREW, "שלום 50% (שלום) של."),
        ("Just ba dcba in this", HEBREW, "Just שלום של in this"),
    ],
)
def test_right_to_left_text_is_in_the_order_of_reading(read, shown, characters, expected):
    assert read("a.pdf", pdf([[typed(shown)]], characters=characters)) == [expected]


def test_a_raised_number_does_not_join_the_one_before_it(read):
    drawn = [typed("Add 10"), typed("-6", x=86, y=704, size=7), typed("grams", x=101)]
    assert read("a.pdf", pdf([drawn])) == ["Add 10⁻⁶ grams"]
    assert read("a.pdf", pdf([[typed("2", y=704, size=7), typed("A note", x=54.2)]])) == ["²A note"]


def test_what_a_font_does_not_tell_is_counted(read):
    odd = typed("7KH\x03IHUU\\\x03OHIW", font="G")
    assert "OCR" in refusal(read, "a.pdf", pdf([[odd]]))
    one_sign = [typed(VERSES[0]), typed("\x05", x=300, font="G")]
    assert read("a.pdf", pdf([[odd], one_sign])) == VERSES[:1]
    assert read.report["omitted"] == {"unreadable-page": 1, "unreadable-character": 1}
    stretched = pdf([[typed("abbbc " * 9)]], characters=dict(zip("abc", "نوص", strict=True)))
    assert "fonts" in refusal(read, "a.pdf", stretched)


def test_a_symbol_with_a_private_code(read):
    drawn = [typed("Z", font="S"), typed("A point", x=70)]
    assert read("a.pdf", pdf([drawn], characters={"Z": "\uf0b7"})) == ["• A point"]


def test_a_title_with_half_a_character_is_empty(read):
    options = {"template": "{title}|{text}"}
    assert read("a.pdf", pdf(["One."], title="Tides"), **options) == ["Tides|One."]
    assert read("a.pdf", pdf(["One."], title="Tides\ud83d"), **options) == ["|One."]


@pytest.mark.parametrize(
    ("pages", "said"),
    [
        ([[typed("A line of words.\n" * 400)]], "page 1 has over 6,250 characters"),
        ([["0 0 m 9 9 l S " * 5000]], "unpacks"),
        ([[typed("A line of words.\n" * 100)]] * 50, "unpacks"),
    ],
)
def test_limits(read, pages, said):
    assert said in refusal(read, "a.pdf", pdf(pages), max_record_size="100kB")


def test_in_widely_spaced_text_a_line_that_recurs_is_no_header(read):
    pages = [["Yes.", *(f"{verse} {word}" for verse in VERSES * 2)] for word in ("ah", "oh", "eh")]
    drawn = [[typed(line, y=750 - 25 * n) for n, line in enumerate(lines)] for lines in pages]
    assert read("a.pdf", pdf(drawn))[0].count("Yes.") == 3
