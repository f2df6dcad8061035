"""EPUB gives its chapters in order, and subtitles the lines that are shown."""

import random

import pytest
from raw_files import book
from support import refusal

SRT = (
    "1\n00:00:01,000 --> 00:00:02,500\n{\\an8}<i>Günaydın,</i>\n<font color=red>Işık</font>!\n\n"
    "2\n00:00:03,000 --> 00:00:04,000 X1:10 X2:20\n1984\n\n"
    "3\n00:00:04,000 --> 00:00:05,000\n- Is a < b?\n\n- Yes & no.\n"
    "4\n00:00:06,000 --> 00:00:07,000\nNo.\n\n5\n00:00:07,000 --> 00:00:08,000\nNo.\n"
)
SHOWN = "Günaydın,\nIşık!\n1984\n- Is a < b?\n- Yes & no.\nNo.\nNo."


def test_a_book_is_its_chapters_in_the_spines_order(read):
    chapters = [
        '<h1>One</h1><p>It <span epub:type="pagebreak">7</span>rained<a id="x"/>.</p>',
        '<aside class="sidebar"><p><![CDATA[A < B]]></p></aside><p hidden="">Draft</p>',
        "<p>The end.</p>",
    ]
    text = "One\n\nIt rained.\n\nThe end.\n\nA < B"
    content = book(chapters, spine=[0, 2, 1])
    assert read("a.epub", content, template="{title}|{text}") == [f"A book|{text}"]
    assert read.report["omitted"] == {"hidden-text": 1}
    assert read("download", content) == [text]


def test_a_missing_chapter_is_counted(read):
    assert read("a.epub", book(["<p>One.</p>", None])) == ["One."]
    (omission,) = read.report["omissions"]
    assert omission["reason"] == "unread-chapter"
    assert "part 8.xhtml" in omission["detail"]


def test_only_a_books_text_counts_towards_the_limit(read):
    picture = [("in/cover.jpg", random.Random(0).randbytes(50_000))]
    assert read("a.epub", book(["<p>One.</p>"], picture), max_record_size="20kB") == ["One."]
    large = book(["<p>One.</p>" * 1000] * 3)
    assert "--max-record-size" in refusal(read, "a.epub", large, max_record_size="20kB")


def test_a_locked_book_is_refused_and_a_scrambled_font_is_no_lock(read):
    def locked(name):
        listing = f'<encryption><CipherReference URI="{name}"/></encryption>'
        return book(["<p>One.</p>"], [("META-INF/encryption.xml", listing)])

    assert "DRM" in refusal(read, "a.epub", locked("in/text/part%209.xhtml"))
    assert read("a.epub", locked("in/serif.otf")) == ["One."]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_subrip(read, encoding, line_end):
    assert read("a.srt", SRT.replace("\n", line_end).encode(encoding)) == [SHOWN]


def test_subtitles_in_a_legacy_encoding_need_its_name(read):
    assert "--encoding" in refusal(read, "a.srt", SRT.encode("cp1254"))
    assert read("a.srt", encoding="windows-1254") == [SHOWN]


def test_webvtt(read):
    source = (
        "WEBVTT - A talk\nLanguage: en\n\nSTYLE\n::cue {color: red}\n\nNOTE Check this\n\n"
        "opening\n00:01.000 --> 00:02.000 align:start\n<v Ada>Tea &amp; <c.loud>cake</c></v>\n7\n\n"
        "NOTE And this\n\nlast\n01:00:02.500 --> 01:00:03.000\n<ruby>海<rt>うみ</rt></ruby>へ\n"
    )
    assert read("a.vtt", source) == ["Tea & cake\n7\n海へ"]


def test_captions_that_roll_up_give_each_line_once(read):
    cues = [" \nso<00:00:00.500><c> today</c>", "so today\n ", "so today\nwe bake", "we bake\n "]
    source = "".join(f"\n00:0{at}.000 --> 00:0{at + 1}.000\n{x}\n" for at, x in enumerate(cues))
    assert read("a.vtt", f"WEBVTT\n{source}") == ["so today\nwe bake"]


def test_three_lines_that_roll_up_and_cues_without_numbers(read):
    cues = ["A", "A\nB", "A\nB\nC", "B\nC\nIt was\n1984", "End"]
    blocks = (f"00:00:0{n},000 --> 00:00:0{n + 1},000\n{cue}\n" for n, cue in enumerate(cues))
    assert read("a.srt", "\n".join(blocks).encode()) == ["A\nB\nC\nIt was\n1984\nEnd"]
