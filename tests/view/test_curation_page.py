"""The page of curation says what `curate` does, and loses no threshold."""

import random
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import yaml
from curating import TURKISH, corpus_of, curate, dropped, paragraphs, reasons
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from support import cli, files_in, prepare, write_jsonl

import corpusmill
from corpusmill._base.ownership import RUN_MARKER
from corpusmill._view import curation, differences

pytestmark = pytest.mark.viewer

COOKIES = "Cookies! Accept all cookies, or manage cookie settings; see our privacy policy. " * 6
MENU = "Home\nNews\nSport\nWeather\n" + "About us and our other pages\n" * 30
LONG = " ".join(paragraphs(45, seed=5))


def texts():
    good, turkish = paragraphs(60), TURKISH.split()
    found = [*good, *[COOKIES] * 20, *(f"# {text}" for text in paragraphs(3, seed=1))]
    found += [f"{MENU}{text} The end of page {n}." for n, text in enumerate(paragraphs(2, 450, 2))]
    for count in range(4, 18, 2):  # These have ever more of one pair of words.
        found.append(f"{paragraphs(1, 60, count + 9)[0]} {'value name ' * count}")
        found.append(" ".join(random.Random(count).sample(turkish, 50)) + " küçük çorba" * count)
    return [*found, f"{LONG} It ends with a zebra.", f"{LONG} It ends with a walrus."]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, bpe):
    """Beside it lies `best`, a selection of what is most like some other good text."""
    folder = tmp_path_factory.mktemp("curation")
    prepare(write_jsonl(folder / "in.jsonl", texts()), bpe, folder / "corpus")
    curate(folder / "corpus", None)
    like = write_jsonl(folder / "good.jsonl", paragraphs(40, seed=3))
    curate(folder / "corpus", folder / "best", near_duplicates=True, like=like, keep="30%")
    return folder / "corpus"


def enter(page, limit):
    page.fill("#limit", limit)
    page.press("#limit", "Enter")


def red_bars(page):
    titles = page.locator("section .bar.dropped title").all_text_contents()
    return sum(int(title.split()[0]) for title in titles)


def test_a_cluster_says_what_becomes_of_its_documents(open_page, corpus):
    best = corpus.with_name("best")
    assert [reasons(best)[number] for number in range(60, 80)] == ["unlike"] * 20
    page = open_page(best, "page=curation")
    roles = page.locator("#clusters li strong")
    expect(roles.first).to_contain_text("Dropped with all its copies")
    enter(page, "100%")
    expect(roles).to_have_text(["The one that stays", *["Copy, dropped"] * 5])
    expect(page.locator("#attribute-keep")).to_contain_text("drops nothing")
    assert red_bars(page) == 0
    page.uncheck("#near_duplicates")
    expect(roles).to_have_text(["First, kept", *["Copy, kept"] * 5])
    # This amount ends among the copies, whose scores are equal.
    like, lengths = corpus.with_name("good.jsonl"), [*map(len, corpusmill.open(corpus))]
    curate(corpus, like=like, keep=101)
    scores = {number: entry["value"] for number, entry in dropped().items()}
    worse = [lengths[number] for number, score in scores.items() if score <= scores[60]]
    tokens = sum(lengths) - sum(worse) + 10 * lengths[60]
    enter(page, f"{tokens:,}")
    expect(page.locator("#command")).to_contain_text(f"--keep {tokens}")
    curate(corpus, like=like, keep=tokens)
    assert 0 < len(dropped().keys() & range(60, 80)) < 20
    assert red_bars(page) == len(dropped())


def test_the_red_bars_are_the_documents_that_are_dropped(open_page, corpus):
    page = open_page(corpus, "page=curation&rules=0&near_duplicates=0&attribute=max-hashes")
    enter(page, "0")
    expect(page.locator("#attribute-max-hashes")).to_contain_text(f"drops {3 / len(texts()):.1%}")
    curate(corpus, threshold="max-hashes=0")
    assert red_bars(page) == len(dropped()) == 3


def test_each_document_stands_beside_the_threshold_of_its_language(open_page, corpus):
    page = open_page(corpus, "page=curation&attribute=max-top-2-gram")
    expect(page.locator("#by-language")).to_contain_text("0.2 for en; 0.214 for tr")
    languages = set()
    for side in ("beyond", "within"):
        headings = page.locator(f"section:has-text('Just {side}') li small").all_text_contents()
        found = [
            re.match(r"(\S+) · threshold (\S+) · language (\w+)", x).groups() for x in headings
        ]
        excess = [float(value) - float(limit) for value, limit, _ in found]
        assert {each > 0 for each in excess} == {side == "beyond"}
        assert excess == sorted(excess, key=abs)
        languages |= {(language, limit) for _, limit, language in found}
    assert languages == {("en", "0.2"), ("tr", "0.214")}


def test_a_threshold_stays_however_it_is_left(open_page, corpus):
    page = open_page(corpus, "page=curation")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    command, box = page.locator("#command"), page.locator("#slider").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 15)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 15, steps=5)
    page.mouse.up()
    dragged = page.input_value("#limit")
    page.click("#tab-rows")
    page.wait_for_selector(".sequences")
    page.click("#tab-curation")
    expect(command).to_contain_text(f"min-words={dragged} ")
    page.fill("#limit", "1,000")
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    assert "min-words=1000 " in page.evaluate("navigator.clipboard.readText()")
    # The answer to this comes while the button is down, and changes the lists above the card.
    page.fill("#limit", "0")
    page.hover("#attribute-max-word-length")
    with page.expect_response("**/api/kept*"):
        page.mouse.down()
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    page.mouse.up()
    expect(page.locator("#attribute-max-word-length")).to_have_attribute("aria-current", "true")
    for typed, meant in (("0,125", "0.125"), ("4,5", "4.5"), ("1,234.5", "1234.5")):
        enter(page, typed)
        expect(command).to_contain_text(f"min-words=0 --threshold max-word-length={meant} ")


def test_the_command_replaces_no_selection_and_writes_in_no_run(open_page, bpe):
    corpus_of(paragraphs(9), bpe, "run/corpus")
    curate("run/corpus", "run/selection", threshold="min-words=5")
    Path("run", RUN_MARKER).write_text("{}")
    before = files_in("run/selection")
    for viewed, out in (("run/selection", "run-kept"), ("run-kept", "corpus-kept")):
        page = open_page(viewed, "page=curation")
        words = shlex.split(page.text_content("#command"))
        assert words[-2:] == ["--out", str(Path(out).absolute())]
        cli(*words[1:])
    enter(page, "7")
    expect(page.locator("#command")).to_contain_text("corpus-kept-2")
    assert files_in("run/selection") == before
    again = partial(curate, "run/corpus", "run-kept", threshold="min-words=6")
    assert "replaces what run-kept held" in again()["notes"][-1]
    assert not again()["notes"]


def test_a_document_opens_whole(open_page, corpus, monkeypatch):
    monkeypatch.setattr(curation, "_PART_TOKENS", len(corpusmill.open(corpus)[83]) // 2 + 1)
    page = open_page(corpus, "page=curation&attribute=max-repeated-lines")
    entry = page.locator("li.document:has-text('line 84 ')")
    expect(entry).not_to_contain_text("The end of page")
    entry.get_by_role("button", name="Open").click()
    entry.get_by_role("button", name="Show more").click()
    expect(entry.locator(".whole")).to_have_text(texts()[83])
    entry.get_by_role("button", name="Close").click()
    expect(entry.locator(".excerpt")).not_to_contain_text("The end of page")


def test_long_copies_are_compared_where_they_differ(open_page, corpus):
    page = open_page(corpus, "page=curation&rules=0")
    expect(page.locator("#clusters")).to_contain_text("Every token is the same.")
    page.click("#smaller")
    expect(page.locator("#clusters del")).to_have_text("zebra")
    expect(page.locator("#clusters ins")).to_have_text("walrus")
    equal = re.search(r"([\d,]+) equal tokens", page.text_content("#clusters"))[1]
    assert int(equal.replace(",", "")) > 4000


@given(size=st.integers(1, 300), edits=st.sets(st.integers(0, 299), max_size=3), cut=st.booleans())
def test_a_comparison_hides_no_difference(monkeypatch, size, edits, cut):
    monkeypatch.setattr(differences, "_COMPARED_TOKENS", 80)
    kept, edits = np.arange(size), sorted(edit for edit in edits if edit < size)
    other = np.delete(kept, edits) if cut else np.where(np.isin(kept, edits), 999, kept)
    found = differences.compare(kept, other, lambda ids: "".join(f"{id} " for id in ids))
    removed = [int(word) for kind, text in found if kind == "removed" for word in text.split()]
    assert bool(found) == bool(edits)
    assert removed == edits[: len(removed)]
    assert removed[:1] == edits[:1]
    assert removed == edits or "differs too" in found[-1][1]


def test_a_bad_threshold_gets_a_note_at_its_field(open_page, corpus):
    page = open_page(corpus, "page=curation")
    enter(page, "2k")
    expect(page.locator("#problem")).to_contain_text("min-words=2k needs a number")
    page.uncheck("#near_duplicates")
    expect(page.locator("#command")).not_to_contain_text("--near-duplicates")
    expect(page.locator("#problem")).to_contain_text("min-words=2k needs a number")
    for limit, caption in (("inf", "drops 100.0%"), ("-inf", "off"), ("20", "20 drops")):
        enter(page, limit)
        expect(page.locator("#attribute-min-words small")).to_contain_text(caption)
        expect(page.locator("#command")).to_contain_text(f"min-words={limit}")
        expect(page.locator("#problem")).to_be_empty()


def test_a_rules_file_that_has_moved_gets_a_note(open_page, corpus):
    config = {"dup_line_frac": 0.3, "top_n_grams": [], "dup_n_grams": [], "stopwords": ["the"]}
    config |= {"min_avg_word_length": 2, "max_avg_word_length": 19, "line_punct_thr": 0.1}
    config |= {"max_non_alpha_words_ratio": 0.7, "new_line_ratio": 0.3}
    Path("rules.yml").write_text(yaml.safe_dump(config))
    shutil.copytree(corpus, "corpus")
    curate(rules_file="rules.yml", threshold="min-stop-words=off")
    shutil.move("rules.yml", "moved.yml")
    page = open_page("kept", "page=curation")
    expect(page.locator("#rules-problem")).to_contain_text("rules.yml is gone")
    expect(page.locator("#command")).not_to_contain_text("--rules-file")
    shutil.move("moved.yml", "rules.yml")
    page.reload()
    expect(page.locator("#command")).to_contain_text("--rules-file")
    expect(page.locator("#rules-problem")).to_be_empty()
