"""No error is a dead end: a number out of range, a refused layout, and a missing or old token."""

import shutil

import pytest
from playwright.sync_api import expect
from support import chunks_in, flip_a_byte, prepare, sentences, write_jsonl
from training import train

pytestmark = pytest.mark.viewer


def test_a_row_that_is_gone_gives_way_to_the_nearest(open_page, bpe):
    prepare(write_jsonl("in.jsonl", sentences(200)), bpe)
    page = open_page("corpus", "seq_len=32&row=40")
    last = len(prepare(write_jsonl("in.jsonl", sentences(9)), bpe).rows(32)) - 1
    expect(page.locator(".sequences")).to_have_attribute("data-row", str(last))
    expect(page.locator("#notice")).to_contain_text("There is no row 40")
    assert f"row={last}" in page.url
    page.fill("#row", "-3")
    page.press("#row", "Enter")
    expect(page.locator(".sequences")).to_have_attribute("data-row", "0")


def test_a_step_that_is_gone_gives_way_to_the_nearest(serve, open_address, corpus_path):
    train(corpus_path, steps=4)
    url = serve("run").url
    batch, row = (open_address(f"{url}#step=4{more}") for more in ("", "&page=rows&row=3"))
    train(corpus_path, steps=2, batch_size=2, out="shorter")
    shutil.rmtree("run")
    shutil.move("shorter", "run")
    expect(batch.locator("#step")).to_have_value("2")
    expect(row.locator(".sequences")).to_have_attribute("data-row", "1")
    assert "step=2" in row.url


def test_a_refused_length_gets_a_note_and_the_row_stays(open_page, corpus_path):
    page = open_page(corpus_path, "seq_len=32&row=2")
    for length, why in (("0", "--seq-len"), ("999999", "up to 131,072 tokens")):
        page.fill("#seq_len", length)
        page.press("#seq_len", "Enter")
        expect(page.locator("#refusal")).to_contain_text(why)
        expect(page.locator("#seq_len")).to_have_value("32")
        expect(page.locator(".sequences")).to_have_attribute("data-row", "2")
    page.click("[title='Next row']")
    expect(page.locator("#refusal")).to_be_empty()


def test_no_error_leads_to_itself(open_page, bpe):
    prepare(write_jsonl("in.jsonl", sentences(50)), bpe)
    page = open_page("corpus", "seq_len=32&row=2")
    way_out = page.locator(".error :is(a, button)")
    page.evaluate("location.hash = 'seq_len=32&row=x'")
    way_out.filter(has_text="Go back").click()
    expect(page.locator(".sequences")).to_have_attribute("data-row", "2")
    shutil.move("corpus", "moved")
    expect(way_out).to_have_text("Try again")
    flip_a_byte(chunks_in("moved")[0])
    shutil.move("moved", "corpus")
    way_out.filter(has_text="Go to the start").click()
    expect(way_out).to_have_text("Try again")
    expect(page.locator(".error")).to_contain_text("is altered")


def test_a_missing_token_and_an_old_one(serve, open_address, corpus_path):
    viewer = serve(corpus_path, token=True)
    page = open_address(viewer.url)
    viewer.close()
    expect(page.locator("#notice")).to_contain_text("The viewer has stopped")
    page.click("[title='Next row']")
    expect(page.locator(".error :is(a, button)")).to_have_text("Try again")
    again = serve(corpus_path, token=True, port=viewer.port)
    expect(page.locator("#notice")).to_contain_text("Open the new address")
    for url, why in (
        (viewer.url, "new address"),
        (viewer.url.partition("?")[0], "needs its token"),
    ):
        assert page.goto(url).status == 403
        expect(page.locator("main [role=alert]")).to_contain_text(why)
        assert again.url.partition("=")[2] not in page.content()
    page.goto(again.url)
    expect(page.locator(".sequences")).to_be_visible()
