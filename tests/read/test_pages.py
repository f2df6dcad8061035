"""A page gives the text that a person reads on it, and what is left out of that is counted."""

import gzip
import random
import unicodedata
import zlib
from html import escape

import brotli
import pytest
from backports import zstd
from raw_files import crawl, page
from support import refusal

from corpusmill._read.raw.web import main_text

ONE = "The mill stood by the stream for two hundred years, and ground the valley's corn."
TWO = "When the railway came, the farmers took their harvest to the town, and it closed."
MENU = "".join(f'<li><a href="/{name}">{name}</a>' for name in ("Home", "Shop", "Blog", "About"))


def text_of(body, head=""):
    return main_text(f"<html><head>{head}</head><body>{body}".encode()).fields["text"]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ('<p><a href="/">京都</a>や<a href="/">奈良</a>へ<b>行く</b>。', "京都や奈良へ行く。"),
        ("<p>A <i>north</i>–<i>south</i>\n road, <b>Ada</b>’<b>s</b>", "A north–south road, Ada’s"),
        ("<p><ruby>山<rp>(</rp><rt>やま</rt><rp>)</rp></ruby>に登る", "山に登る"),
        ("<p>2<sup>10</sup>, 5<sup><i>-1</i></sup>, 3<sup>1.5</sup>", "2¹⁰, 5⁻¹, 3^(1.5)"),
        ("<p>The 2<sup>nd</sup> has 2<sup>n</sup> of CO<sub>2</sub>", "The 2nd has 2^n of CO₂"),
        (
            "<h1>Rules</h1><ul><li>Knock.<li><p>Wait.</ul><p>Go.",
            "Rules\n\n• Knock.\n• Wait.\n\nGo.",
        ),
        ("<ol start=4><li>Stir<ul><li>well</ul><li>Bake</ol>", "4. Stir\n  • well\n5. Bake"),
        ("<table><tr><th>a<th>b<th>c<tr><td><p>1<td><td><p>3</table>", "a\tb\tc\n1\t\t3"),
        ("<pre>if a:\n    <b>go</b>()\n</pre>one<br>two", "if a:\n    go()\n\none\ntwo"),
        ("<p>Wasser&shy;fall <math alttext='x^2'><mi>x</mi></math>", "Wasserfall x^2"),
    ],
)
def test_the_text_is_as_it_is_shown_also_in_a_crawl(read, body, text):
    assert read("a.html", body) == [text]
    assert read("a.warc", crawl([("200 OK", "text/html", body.encode())])) == [text]


SCRIPTS = [(0x21, 0x7E), (0xC0, 0x17F), (0x391, 0x3A1), (0x410, 0x44F), (0x5D0, 0x5EA)]
SCRIPTS += [(0x621, 0x64A), (0x905, 0x94D), (0xE01, 0xE30), (0x2010, 0x2027), (0x3001, 0x3011)]
SCRIPTS += [(0x3041, 0x3096), (0x4E00, 0x9FFF), (0xAC00, 0xD7A3), (0x1F600, 0x1F64F)]
INLINE = "a abbr b bdi big button cite code del em font i ins kbd label mark q s small span x-y"
NAMES = ["", "nav", "ad", "site-header", "share", "footer", "note"]
FRAMES = ["<p>{}</p>", "<h2>{}</h2>", "<ul><li>{}</ul>", "<ol><li>{}</ol>", "<div>{}</div>"]
FRAMES += ["<blockquote>{}</blockquote>", "<table><tr><td>{}</table>", "<dl><dd>{}</dl>"]


def inline(rng, depth=0):
    """Return some markup, and its characters. Most texts in it are very short."""
    if depth == 4 or rng.random() < 0.4:
        low, high = rng.choice(SCRIPTS)
        text = "".join(chr(rng.randint(low, high)) for _ in range(rng.choice([1, 1, 2, 9])))
        return escape(text) + rng.choice(["", "", " "]), text
    inner = [inline(rng, depth + 1) for _ in range(rng.randint(1, 4))]
    markup, text = map("".join, zip(*inner, strict=True))
    tag = rng.choice([*INLINE.split(), "sup", "sub"])
    return f'<{tag} href="/x" class="{rng.choice(NAMES)}">{markup}</{tag}>', text


@pytest.mark.parametrize("seed", range(10))
def test_every_character_of_an_article_is_kept_in_order(seed):
    def plain(text):  # Raised digits, bullets, numbers and the brackets of a power may differ.
        text = "".join(unicodedata.normalize("NFKD", x) for x in text)
        return [x for x in text if x not in " \t\n•1.^()-−–"]

    rng = random.Random(seed)
    for _ in range(60):
        parts = [inline(rng) for _ in range(rng.randint(1, 8))]
        body = "".join(rng.choice(FRAMES).format(markup) for markup, _ in parts)
        body = f"<article><p>{ONE}</p>{body}<p>{TWO}</p></article>"
        for _ in range(rng.randrange(4)):
            body = f'<div class="{rng.choice(NAMES)}">{body}</div>'
        found = text_of(f"<nav><ul>{MENU}</ul></nav>{body}<footer>Small print</footer>")
        assert plain(found) == plain(ONE + "".join(text for _, text in parts) + TWO)


@pytest.mark.parametrize(
    "frame",
    [
        "<div class='top page-header'><article>{}</article></div>",
        "<form id=sidebar>{}</form>",
        "<div class='post has-sidebar tag-ads'>{}</div>",
        "<ul>" + MENU + "</ul>{}<a href=/>Next</a>",
        "<header>My site</header><div role=navigation>Start</div>{}<aside>Hello</aside>",
        "<div class=cookieBar>We use cookies to count our visitors, as nearly all sites do</div>{}",
        "<p>Log in<main>{}<div class=share><a href=/>Post it</a></div></main><p>Since 1990",
    ],
)
def test_menus_go_and_a_wrapper_stays_whatever_its_name(frame):
    assert text_of(frame.format(f"<p>{ONE}<p>{TWO}</p>")) == f"{ONE}\n\n{TWO}"


@pytest.mark.parametrize(
    "part",
    [
        "<div class=section id=cookies-and-ads>Short.</div>",
        "<div class=related-work>Short.</div>",
        "<table><tr class=header><td>Short.</table>",
        "<article><aside>Short.</aside></article>",
    ],
)
def test_a_part_of_the_text_stays_though_its_name_is_a_menus(part):
    assert text_of(f"<p>{ONE}</p>{part}<p>{TWO}") == f"{ONE}\n\nShort.\n\n{TWO}"


def test_a_list_of_links_amid_prose_stays():
    listed = "• Home\n• Shop\n• Blog\n• About"
    assert text_of(f"<p>{ONE}<ul>{MENU}</ul><p>{TWO}") == f"{ONE}\n\n{listed}\n\n{TWO}"


def test_hidden_text_is_left_out_and_counted(read):
    style = ".a, p.b {display: none} .c {display: none} .open .c {display: block}"
    style += "@media print {.d {display: none}}"
    body = (
        f"<nav>Start<p hidden>Menu</p>Shop</nav><h1>Mill</h1><p>{ONE}<span hidden> No.</span></p>"
        "<p style='DISPLAY: none'>No.<p class=a>No.<p class=b>No.<p class=c>Yes.<p class=d>Too."
    )
    assert read("a.html", f"<style>{style}</style>{body}") == [f"Mill\n\n{ONE}\n\nYes.\n\nToo."]
    assert read.report["omitted"] == {"hidden-text": 4}


def test_a_page_of_whose_prose_little_is_kept_is_counted(read):
    asides = f"<aside><p>{TWO}<p>{TWO}<p>{TWO}</aside>" * 3
    pages = [f"<p>{ONE}</p>{asides}", f"<ul>{MENU}</ul>", f"<p>{ONE}</p><aside>{TWO[:70]}</aside>"]
    assert read("a.warc", crawl(("200 OK", "text/html", x.encode()) for x in pages)) == [ONE, ONE]
    assert read.report["skipped"] == {"only-menus": 1}
    (omission,) = read.report["omissions"]
    assert (omission["reason"], omission["record"]) == ("prose-among-menus", 2)


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("Shift_JIS", "cp932", "第③章は髙橋さんの話"),
        ("euc-jp", "euc_jis_2004", "第③章の話"),
        ("iso-2022-jp", "iso2022_jp", "第三章の話"),
        ("ks_c_5601-1987", "cp949", "햏자와 쀍"),
        ("gb2312", "gb18030", "朱镕基与𠮷"),
        ("big5", "big5hkscs", "佢嘅書"),
        ("tis-620", "cp874", "‘น้ำ’…"),
        ("iso-8859-1", "cp1252", "“Süß” – 5 €"),
        ("us-ascii", "cp1252", "café"),
        ("utf-16", "utf-8", "café"),
    ],
)
def test_a_label_means_what_it_does_to_a_browser(read, label, codec, text):
    head = f'<!-- <meta charset="koi8-r"> --><meta charset="{label}">'
    assert read("a.html", page(text, head=head).encode(codec)) == [text]
    bare = page(text).encode(codec)
    assert read("b.html", bare, encoding=label if label != "utf-16" else None) == [text]
    assert read("a.warc", crawl([("200 OK", f"text/html; charset={label}", bare)])) == [text]


def test_a_stray_byte_costs_only_itself(read):
    assert read("a.html", b"<!-- \xa9 -->" + page("Käse").encode()) == ["Käse"]
    assert not read.report["omitted"]
    assert read("a.html", b"<meta charset=utf-8><p>It\x92s late.") == ["It\ufffds late."]
    assert read.report["omitted"] == {"undecodable-character": 1}
    wrong = "<meta charset=utf-8><p>Une fenêtre fermée à clé.".encode("cp1252")
    assert "--encoding" in refusal(read, "a.html", wrong)


def test_a_crawls_pages_are_unpacked_or_counted(read):
    body = page(ONE).encode()
    packed = [("br", brotli.compress(body)), ("zstd", zstd.compress(body)), ("br", body)]
    packed += [("gzip", gzip.compress(body)), ("deflate", zlib.compress(body, wbits=-15))]
    packed += [("gzip, br", brotli.compress(gzip.compress(body)))]
    packed += [("gzip", gzip.compress(body)[:-8])]
    packed += [("compress", b"\x1f\x9d\x90<"), ("zstd", b"(\xb5/\xfd"), ("", gzip.compress(body))]
    packed += [("br", brotli.compress(b" " * 10**7, quality=1))]
    kind = "text/html; charset=windows-1252"
    responses = [("200 OK", kind, data, ("Content-Encoding", name)) for name, data in packed]
    chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    responses.append(("200 OK", kind, chunks, ("Transfer-Encoding", "chunked")))
    assert read("a.warc", crawl(responses), on_error="skip", max_record_size="1MB") == [ONE] * 8
    assert read.report["skipped"] == {"unreadable-compression": 2, "not-a-page": 1, "too-large": 1}
    assert read.report["omitted"] == {"cut-page": 1}


@pytest.mark.parametrize(
    "tangle",
    [
        "<div>" * 40_000,
        "<div></span>" * 40_000,
        "<li><dd>" * 40_000,
        "".join(f"<p><b id={number}>a</p>" for number in range(2000)),
        "<p " + " ".join(f"a{number}" for number in range(50_000)) + ">",
    ],
    ids=["deep", "misclosed", "items", "reopened", "attributes"],
)
def test_a_page_that_would_stall_the_parser_is_counted(read, tangle):
    assert "unclosed tags" in refusal(read, "a.html", tangle)
    assert read("a.warc", crawl([("200 OK", "text/html", tangle.encode()), ONE])) == [ONE]
    assert read.report["skipped"] == {"too-deep": 1}


def test_thousands_of_unclosed_tags_are_read():
    assert text_of("<div><font size=2>Again." * 5000) == "\n".join(["Again."] * 5000)
    assert text_of("Choose.<select>" + "<option selected>a" * 100_000) == "Choose."


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("<math><mn>2</mn><mfrac><mn>1</mn><mn>3</mn></mfrac></math>", "2(1/3)"),
        ("<math><msqrt><msup><mn>10</mn><mn>4</mn></msup></msqrt></math>", "√(10⁴)"),
        ('So <script type="math/tex">a^2</script><script>b()</script> is', "So a^2 is"),
        ('I <img class="emoji" alt="❤"> it<img alt="A photo">', "I ❤ it"),
        ('<span class="mwe-math-mathml-a11y" style="display: none;"><math alttext="x">', "x"),
        ("3<sup><i>k</i>+1</sup> in 1984<sup><a>4</a>,<a>5</a></sup>", "3^(k+1) in 1984^(4,5)"),
        (
            "<table><tr><td><td>B<td>C<tr><td rowspan=2>a<td>b<td>c<tr><td>d<td>e"
            "<tr><td colspan=2>f<td>g</table>",
            "\tB\tC\na\tb\tc\n\td\te\nf\t\tg",
        ),
        ('<div style="white-space: pre-wrap">a\n  b</div>', "a\n  b"),
        ("<pre><div>a</div><div>\n</div><div> b</div></pre>", "a\n\n b"),
        ('<div style="display:flex"><span>1</span><span>2</span></div>', "1\n2"),
        ('<span style="display: block">1</span>2<span style="display:inline-block">3', "1\n23"),
        ('<ol type="a"><li>x<li>y</ol><ol type="I" start="4"><li>z', "a. x\nb. y\nIV. z"),
        ('<ol reversed><li>x<li>y</ol><ol style="list-style:none"><li>z', "2. x\n1. y\nz"),
        (f'<h1>Mills</h1><div hidden id="S:1"><p>{ONE}</div>', f"Mills\n\n{ONE}"),
    ],
)
def test_formulas_tables_and_styles_are_read_as_they_are_shown(body, text):
    assert text_of(body) == text


@pytest.mark.parametrize(
    "body",
    [
        f'<div class="card-header">Why?</div><p>{ONE}<p>{TWO}',
        f'<header class="entry-header"><h2>Why?</h2></header><p>{ONE}<p>{TWO}',
        f'<p>{ONE}<div id="informed-consent"><h2>Why?</h2></div><p>{TWO}',
        f'<div class="content-sidebar-wrap"><p>Why?</div><p>{ONE}<p>{TWO}',
        f'<p>{ONE}<p>{TWO}<aside role="doc-footnote">Why?</aside>',
        f"<p>{ONE}<p>{TWO}<blockquote>No.<footer>Why?</footer></blockquote>",
        f"<article><p>{ONE}<p>{TWO}</article><div>Why?</div>",
    ],
)
def test_a_part_of_the_text_is_no_menu_for_its_name_or_its_place(body):
    text = text_of(f"<div class=header>The site<ul>{MENU}</ul></div>{body}<footer>Ours</footer>")
    assert "Why?" in text
    assert not {"site", "Home", "Ours"} & set(text.split())


@pytest.mark.parametrize(
    ("label", "content", "text"),
    [
        ("euc-jp", b"\xad\xa1\xfc\xe2\xc0\xee", "①髙川"),
        ("gbk", b"5\x80\xd6\xd0", "5€中"),
        ("big5", b"5\xa3\xe1\xa4\xa4", "5€中"),
    ],
)
def test_what_windows_added_to_an_encoding_is_read(label, content, text):
    assert main_text(b"<p>" + content + b"</p>", label).fields["text"] == text


def test_a_record_that_is_longer_than_it_says_is_counted(read, capfd):
    content = crawl(("200 OK", "text/html", f"<p>{x}</p>".encode()) for x in (ONE, TWO))
    first, second = read("a.warc", content.replace(b"corn.", b"corn, wheat and rye."))
    assert ("rye" in first, second) == (False, TWO)
    assert read.report["omitted"] == {"wrong-length": 1}
    assert "WARNING" not in capfd.readouterr().err
