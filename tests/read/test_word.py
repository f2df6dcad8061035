"""A Word file gives what a person reads in it."""

import pytest
from office_files import edited, word, word_of
from support import refusal


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def paragraph(*runs, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{''.join(runs)}</w:p>"


def style(name, content):
    return f'<w:style w:styleId="{name}">{content}</w:style>'


def math(kind, properties="", **parts):
    """Each part is some XML, or a text."""
    inner = (x if "<" in x else f"<m:r><m:t>{x}</m:t></m:r>" for x in parts.values())
    content = "".join(f"<m:{name}>{x}</m:{name}>" for name, x in zip(parts, inner, strict=True))
    return f"<m:{kind}><m:{kind}Pr>{properties}</m:{kind}Pr>{content}</m:{kind}>"


def field(instruction, result=""):
    begin, separate, end = (
        f'<w:r><w:fldChar w:fldCharType="{x}"/></w:r>' for x in ("begin", "separate", "end")
    )
    return f"{begin}<w:r><w:instrText>{instruction}</w:instrText></w:r>{separate}{result}{end}"


RAISED = '<w:vertAlign w:val="superscript"/>'


def test_a_word_file_with_a_table(read):
    assert read("a.docx", word(["One.", "", "Two."], ["a", "b"])) == ["One.\nTwo.\na\tb"]


def test_the_title_is_a_field(read):
    assert read("a.docx", word(["One."]), text_key="title") == ["Notes"]


def test_the_limit_holds_for_the_unpacked_file(read):
    content = word_of(paragraph(run("The tide comes in twice a day.")) * 2000)
    assert "--max-record-size" in refusal(read, "a.docx", content, max_record_size="100kB")


@pytest.mark.parametrize("is_strict", [False, True])
def test_the_strict_format_and_a_lost_picture_are_no_damage(read, is_strict):
    body = paragraph(run("Let "), f"<m:oMath>{math('sSup', e='a', sup='2')}</m:oMath>")
    assert read("a.docx", word_of(body, [("image", "media/a.png", b"")], is_strict)) == ["Let a²"]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (math("f", num="a+b", den="2"), "(a+b)/2"),
        (math("sSubSup", e="x", sub="i", sup="n+1"), "x_i^(n+1)"),
        (math("rad", deg="3", e=math("f", num="1", den="x")), "³√(1/x)"),
        (math("nary", '<m:chr m:val="∑"/>', sub="k=1", sup="n", e="k"), "∑_(k=1)^n k"),
        (math("nary", sub="", sup="", e="f"), "∫ f"),
        (math("d", '<m:begChr m:val="["/>', e="0,1"), "[0,1)"),
        (math("func", fName=math("limLow", e="lim", lim="x→0"), e="x"), "lim_(x→0) x"),
        (math("m", mr="<m:e><m:t>1</m:t></m:e><m:e><m:t>0</m:t></m:e>"), "1, 0"),
    ],
)
def test_a_formula_is_written_on_one_line(read, formula, expected):
    body = paragraph(run("So "), f"<m:oMath>{formula}</m:oMath>", run("."))
    assert read("a.docx", word_of(body)) == [f"So {expected}."]


@pytest.mark.parametrize(
    ("runs", "expected", "omitted"),
    [
        ([run("4 k"), '<w:r><w:sym w:font="Symbol" w:char="F057"/></w:r>'], "4 kΩ", {}),
        ([run("m", '<w:rFonts w:ascii="Symbol"/>'), run("g")], "µg", {}),
        (['<w:r><w:sym w:font="Wingdings" w:char="F0E0"/></w:r>', run(" on")], "→ on", {}),
        (
            [run("a"), '<w:r><w:sym w:font="X" w:char="F041"/></w:r>'],
            "a",
            {"unreadable-character": 1},
        ),
        ([run("2"), run("-8", RAISED), run(", 2"), run("k", RAISED)], "2⁻⁸, 2^k", {}),
        ([run("the 4"), run("th ", RAISED), run("day")], "the 4th day", {}),
        (
            [
                f"<w:r><w:ruby><w:rt>{run('うみ')}</w:rt><w:rubyBase>{run('海')}</w:rubyBase></w:ruby></w:r>"
            ],
            "海",
            {"ruby": 1},
        ),
        ([field(r"EQ \* jc2 \* hps10 \o\ad(\s\up 9(やま),山)"), run("へ")], "山へ", {"ruby": 1}),
        ([run("See "), field("REF a", run("above"))], "See above", {}),
        (
            [run("If "), "<w:r><w:object><x:OLEObject/></w:object></w:r>"],
            "If",
            {"embedded-object": 1},
        ),
        ([run("Yes"), "<w:r><w:commentReference/></w:r>"], "Yes", {"comment": 1}),
        (
            [
                f"<x:AlternateContent><x:Choice/><x:Fallback>{run('🙂')}</x:Fallback></x:AlternateContent>"
            ],
            "🙂",
            {},
        ),
    ],
)
def test_what_is_no_plain_text_is_read_or_counted(read, runs, expected, omitted):
    assert read("a.docx", word_of(paragraph(*runs))) == [expected]
    assert read.report["omitted"] == omitted


def test_hidden_text_is_left_out_and_counted(read):
    styles = style("Key", "<w:rPr><w:vanish/></w:rPr>") + style("Own", '<w:basedOn w:val="Key"/>')
    body = paragraph(
        run("Shown"), run(" one", "<w:vanish/>"), run(" two", '<w:rStyle w:val="Own"/>')
    )
    undone = run("Also shown", '<w:vanish w:val="0"/>')
    body += paragraph(run("three"), undone, properties='<w:pStyle w:val="Key"/>')
    assert read("a.docx", word_of(body, [("styles", "s.xml", styles)])) == ["Shown\nAlso shown"]
    assert read.report["omitted"] == {"hidden-text": 3}
    assert "1 hidden-text" in refusal(read, "a.docx", word_of(paragraph(run("a", "<w:vanish/>"))))


def test_changes_are_accepted(read):
    body = paragraph(
        run("One "), f"<w:del>{run('old ')}</w:del>", properties="<w:rPr><w:del/></w:rPr>"
    )
    body += paragraph(f"<w:ins>{run('line.')}</w:ins>")
    body += (
        f"<w:tbl><w:tr><w:trPr><w:del/></w:trPr><w:tc>{paragraph(run('x'))}</w:tc></w:tr></w:tbl>"
    )
    assert read("a.docx", word_of(body)) == ["One line."]


def test_a_text_box_comes_once_after_its_paragraph(read):
    box = f"<w:txbxContent>{paragraph(run('Aside'))}</w:txbxContent>"
    twice = f"<x:Choice>{box}</x:Choice><x:Fallback>{box}</x:Fallback>"
    body = paragraph(
        run("A sen"), f"<x:AlternateContent>{twice}</x:AlternateContent>", run("tence")
    )
    assert read("a.docx", word_of(body)) == ["A sentence\nAside"]


def test_footnotes_follow_the_text_and_a_header_is_counted(read):
    mark = f'<w:r><w:rPr>{RAISED}</w:rPr><w:footnoteReference w:id="7"/></w:r>'
    notes = f'<w:footnote w:id="7">{paragraph(run(" Or so."))}</w:footnote>'
    parts = [("footnotes", "f.xml", notes), ("header", "h.xml", paragraph(run("Draft")))]
    assert read("a.docx", word_of(paragraph(run("In 1900"), mark), parts)) == ["In 1900¹\n¹ Or so."]
    assert read.report["omitted"] == {"running-line": 1}


def test_lists_have_their_numbers(read):
    levels = [("upperRoman", "%1."), ("lowerLetter", "%1.%2)"), ("bullet", "-")]
    numbering = "".join(
        f'<w:lvl w:ilvl="{n}"><w:start w:val="1"/><w:numFmt w:val="{form}"/>'
        f'<w:lvlText w:val="{text}"/></w:lvl>'
        for n, (form, text) in enumerate(levels)
    )
    numbering = f'<w:abstractNum w:abstractNumId="0">{numbering}</w:abstractNum>'
    again = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="4"/></w:lvlOverride>'
    for name, more in ((1, ""), (2, again)):
        numbering += f'<w:num w:numId="{name}"><w:abstractNumId w:val="0"/>{more}</w:num>'
    item = '<w:numPr><w:numId w:val="{}"/><w:ilvl w:val="{}"/></w:numPr>'
    items = [(1, 0), (1, 1), (1, 1), (1, 2), (1, 0), (1, 1), (2, 0)]
    body = "".join(paragraph(run("x"), properties=item.format(*x)) for x in items)
    (text,) = read("a.docx", word_of(body, [("numbering", "n.xml", numbering)]))
    assert text.split("\n") == ["I. x", "I.a) x", "I.b) x", "x", "II. x", "II.a) x", "IV. x"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("b.docx", word_of(paragraph(run("Geçit"))), "Before\nGeçit"),
        ("b.html", "<html><body><p>Geçit</p></body></html>", "Before\nGeçit"),
        ("b.txt", "Geçit", "Before\nGeçit"),
        (
            "b.mht",
            "Content-Type: text/html; charset=iso-8859-9\n"
            "Content-Transfer-Encoding: quoted-printable\n\n<p>Ge=E7it</p>",
            "Before\nGeçit",
        ),
        ("b.rtf", r"{\rtf1 Text}", "Before"),
    ],
    ids=lambda x: x if isinstance(x, str) and x.startswith("b.") else "",
)
def test_an_imported_part_is_read_or_counted(read, name, content, expected):
    body = paragraph(run("Before")) + '<w:altChunk r:id="aFChunk"/>'
    assert read("a.docx", word_of(body, [("aFChunk", name, content)])) == [expected]
    assert read.report["omitted"] == ({"imported-part": 1} if expected == "Before" else {})


def test_damage_is_one_bad_record(read):
    read("all/a.docx", word(["One."]))
    entity = '<!DOCTYPE a [<!ENTITY a "b">]><w:document'
    damaged = [
        word_of("<w:sdt>" * 5000 + "</w:sdt>" * 5000),
        word_of("<w:p>"),
        edited(word_of(paragraph(run("&a;"))), lambda x: x.replace("<w:document", entity)),
        b"\xd0\xcf\x11\xe0" + bytes(99),
    ]
    for number, content in enumerate(damaged):
        assert "is damaged, has a password" in refusal(read, f"all/b{number}.docx", content)
    assert read("all", on_error="skip") == ["One."]
    assert read.report["skipped"] == {"invalid-document": 4}


def test_shifted_runs_fractions_tables_and_rarer_ways_to_show_a_letter(read):
    up, down = (f'<w:vertAlign w:val="{x}script"/>' for x in ("super", "sub"))
    two, half = "<m:r><m:t>2</m:t></m:r>", math("f", num="1", den="2")
    cells = "".join(f"<w:tc>{paragraph(run(text))}</w:tc>" for text in ("", "a", "b"))
    entries = '<w:result w:val="1"/><w:listEntry w:val="No"/><w:listEntry w:val="Yes"/>'
    choice = f'<w:fldChar w:fldCharType="begin"><w:ffData><w:ddList>{entries}</w:ddList></w:ffData>'
    body = [
        paragraph(run("1"), run("s", up), run("t", up), run(",10"), run("-0.5", up)),
        paragraph(run("101"), run("2", down)),
        paragraph(f"<m:oMath>{two}{half}</m:oMath>"),
        f"<w:tbl><w:tr>{cells}</w:tr></w:tbl>",
        paragraph(run("O"), properties='<w:framePr w:dropCap="drop"/>'),
        paragraph(run("nce 5"), field(r'SYMBOL 109 \f "Symbol" \s 12'), run("m")),
        paragraph(f"<w:r>{choice}</w:fldChar></w:r>"),
    ]
    lines = ["1st,10^(-0.5)", "101₂", "2(1/2)", "\ta\tb", "Once 5µm", "Yes"]
    assert read("a.docx", word_of("".join(body))) == ["\n".join(lines)]
