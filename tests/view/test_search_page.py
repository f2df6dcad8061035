"""The page of results, and the summary, in a real browser."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from modelzoo import configure
from playwright.sync_api import expect
from support import cli, hub_tokenizer, prepare, reference, sentences, write_jsonl
from training import train

import corpusmill
from corpusmill._train.step import Trainer

pytestmark = pytest.mark.viewer


def search(page, text, status):
    page.fill("[type=search]", text)
    page.press("[type=search]", "Enter")
    expect(page.locator("main h2 bdi")).to_have_text(f"“{text}”")
    expect(page.locator("[role=status]")).to_have_text(status)
    return page.locator(".entry small").all_text_contents()


def found(page):
    page.wait_for_selector(".word.found")
    return "".join(page.locator(".word.found").all_text_contents()).replace("·", " ").strip()


def test_an_unknown_token_stands_only_for_what_is_unknown(open_page):
    texts = ["ve ☃ sonra ve diğer", "ve ☃", "veya daha", "bu yada şu", "Ali☃ Ali ' nin", "Ali’nin"]
    tokenizer = hub_tokenizer("google-bert/bert-base-multilingual-cased")
    page = open_page(prepare(write_jsonl("in.jsonl", texts), tokenizer))
    assert search(page, "ve diğer", "1 result") == ["Row 0 · in.jsonl, line 1"]
    expect(page.locator("mark")).to_have_text("ve diğer")
    expect(page.locator(".notes")).to_contain_text("what it said is lost")
    assert search(page, "yada", "1 result") == ["Row 0 · in.jsonl, line 4"]
    assert search(page, "Ali'nin", "2 results") == [
        "Row 0 · in.jsonl, line 5",
        "Row 0 · in.jsonl, line 6 · may be another text",
    ]
    expect(page.locator(".notes")).to_contain_text("whether there was a space")
    search(page, "☃", "Nothing found")
    expect(page.locator(".notes")).to_contain_text("stores ☃ as its unknown token")


def test_what_a_tokenizer_changes_is_said(open_page):
    tokenizer = hub_tokenizer("google-bert/bert-base-uncased")
    page = open_page(prepare([{"text": "Çok iyi"}, {"text": "cok [SEP] az"}], tokenizer))
    search(page, "çok", "2 results")
    expect(page.locator(".notes")).to_contain_text("drops accents")
    search(page, "cok [SEP]", "1 result")


def test_quotes_and_case(open_page, bpe):
    texts = ["«bir» „bir“ ‘bir’ 'bir' bir", "die Straße", "η οδός", "a <mask> b"]
    page = open_page(prepare(write_jsonl("in.jsonl", texts), bpe))
    assert search(page, '"bir"', "1 result") == ["Row 0 · in.jsonl, line 1 · one of 4 matches"]
    for typed, marked in (("STRASSE", "Straße"), ("ΟΔΌΣ", "οδός"), ("a <mask> b", "a <mask> b")):
        search(page, typed, "1 result")
        expect(page.locator("mark")).to_have_text(marked)
        expect(page.locator(".notes")).to_be_empty()


def test_neither_a_match_nor_its_context_leaves_its_side_of_a_pair(open_page, bpe):
    pairs = [{"prompt": "Q", "chosen": f" {'a' * n} Z", "rejected": " b"} for n in (1, 9)]
    page = open_page(prepare(pairs, bpe))
    search(page, "Z</s><s>Q", "Nothing found")
    for typed, snippet in (("aaa Z", "Q aaaaaaaaa Z"), ("Q b", "Q b")):
        search(page, typed, re.compile("results?"))
        expect(page.locator(".snippet").last).to_have_text(f"<s>{snippet}</s>")


def test_the_text_around_a_match_has_no_broken_character(open_page, bpe):
    page = open_page(prepare([{"text": f"{'☃' * 9}QQQ{'☃' * 9}"}], bpe))
    search(page, "QQQ", "1 result")
    expect(page.locator(".snippet")).to_have_text(re.compile("^☃+QQQ☃+$"))


def test_a_special_token_is_found_by_its_whole_name_only(open_page, bpe):
    page = open_page(prepare([{"instruction": "Q", "output": "A"}], bpe, chat_template="chatml"))
    search(page, "start", "Nothing found")
    search(page, "A<|im_end|>", "1 result")
    expect(page.locator("mark")).to_have_text("A<|im_end|>")


def test_a_phrase_that_is_cut_from_the_prompt_is_found_in_the_answer(open_page, bpe):
    prompt = f"a needle, lost {' '.join(sentences(9))}"
    corpus = prepare([{"prompt": prompt, "completion": " or a needle"}], bpe)
    page = open_page(corpus, seq_len=32)
    assert search(page, "lost", "1 result")[0].startswith("In no row: cut or left out")
    assert search(page, "a needle", "1 result")[0].startswith("Row 0")
    page.click(".entry")
    assert found(page) == "a needle"
    expect(page.locator(".word.found").first).to_have_class(re.compile("loss"))


def test_a_phrase_across_a_rows_end_has_the_steps_of_both_rows(open_page, bpe, monkeypatch):
    corpus = prepare([{"text": "0" * 12 + "QQQZZZ" + "1" * 60}], bpe)
    letters, steps, step = {reference(bpe).token_to_id(c): c for c in "QZ"}, [], Trainer.step

    def noting(self, batch, number, *rest):
        ids = batch["input_ids"].ravel().tolist()
        steps.extend((number, letter * 3) for id, letter in letters.items() if id in ids)
        return step(self, batch, number, *rest)

    monkeypatch.setattr(Trainer, "step", noting)
    train(corpus.path, "llama", seq_len=16, batch_size=1, steps=10, validation_fraction=0)
    assert {text for _, text in steps} == {"QQQ", "ZZZ"}
    page = open_page("run")
    search(page, "QQQZZZ", "1 result")
    expect(page.locator(".others")).to_have_text("Also in row 1")
    links = page.locator(".steps span:has-text('Trained') a")
    expect(links).to_have_text([str(number) for number, _ in steps])
    for number, (_, text) in enumerate(steps[:2]):
        links.nth(number).click()
        assert found(page) == text
        page.go_back()


def test_a_token_of_a_text_file_has_its_own_line(open_page, bpe, wordpiece):
    lines = [*sentences(297), "", "before", "a QQQ here", "after Z", *sentences(9)]
    Path("a.txt").write_bytes("\r\n".join(lines).encode())
    page = open_page(prepare("a.txt", bpe), seq_len=1000)
    (label,) = search(page, "QQQ", "1 result")
    assert label.endswith("a.txt, line 300")
    page.click(".entry")
    expect(page.locator("#inspector")).to_contain_text("a.txt, line 300")
    page.hover(".word:text-is('Z')")
    expect(page.locator("#inspector")).to_contain_text("a.txt, line 301")
    row, heading = label.partition(" · ")[0], page.locator(".text .source").text_content()
    first = int(heading.rpartition(" ")[2])
    assert page.locator(".line").first.text_content().split("↵")[1].strip()[:9] == lines[first][:9]
    shown = cli("show", "corpus", "--seq-len", 1000, "--row", row.split()[1], "--rows", 1)
    assert f"{row}: {heading}" in shown.stdout

    page = open_page(prepare("a.txt", wordpiece, "other"))
    assert search(page, "before", "1 result")[0].endswith("a.txt, the document from line 1")
    page.click(".entry")
    expect(page.locator("#inspector")).to_contain_text("a.txt, the document from line 1")


def test_a_phrase_that_begins_at_an_hdf5_rows_last_label(open_page, bpe):
    corpusmill.cerebras(configure(bpe, ["0" * 40]), quiet=True)
    for path in Path("output").glob("*.h5"):
        path.unlink()
    ids = np.array([reference(bpe).token_to_id(c) for c in "0123QZ567J"]).reshape(2, 5)
    with h5py.File("output/a.h5", "w") as file:
        file["data"] = np.stack([ids[:, :-1], np.ones((2, 4), int), ids[:, 1:]], axis=1)
    page = open_page("output")
    for typed, marked in (("QZ", "Q"), ("23QZ", "23Q"), ("J", "J"), ("Z5", "Z5")):
        search(page, typed, "1 result")
        page.click(".entry")
        assert found(page) == marked
        expect(page.locator(".cell.found .input")).to_have_text(list(marked.strip("QJ")))
        expect(page.locator(".label.found")).to_have_text(re.findall("[QJ]", marked))


def test_the_page_says_that_it_searches_and_keeps_the_focus(open_page, bpe):
    page, held = open_page(prepare([{"text": f"needle {n}"} for n in range(70)], bpe)), []
    page.route("**/api/search*", lambda route: held.append(route))
    with page.expect_request("**/api/search*"):
        search(page, "needle", "Searching…")
    page.unroute_all()
    more = page.locator("text=Find more")
    expect(more).to_be_visible()
    more.press("Enter")
    expect(page.locator("[role=status]")).to_have_text("60 results in the first 86%")
    expect(more).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("[role=status]")).to_have_text("70 results")
    expect(page.locator(".entry").nth(60)).to_be_focused()


def test_the_summary_names_every_damaged_hdf5_file(open_page, bpe, monkeypatch):
    monkeypatch.setattr("corpusmill._view.hdf5._SAMPLED_FILES", 1)
    processing = {"read_chunk_size": 1, "write_chunk_size": 4}
    corpusmill.cerebras(configure(bpe, sentences(60), processing=processing), quiet=True)
    Path("output/output_chunk_0_2.h5").unlink()
    paths, rows = list(Path("output").glob("*.h5")), 0
    for path in paths:
        with h5py.File(path) as file:
            rows += len(file["data"])
    Path("output/output_chunk_0_2.h5").write_bytes(b"\x89HDF")
    page = open_page("output", "page=summary")
    expect(page.locator(".tile").first).to_have_text(
        f"Rows{rows}of 16, in {len(paths)} files, without 1 damaged"
    )
    expect(page.locator("[aria-label='Damaged files']")).to_contain_text("0_2.h5 is damaged")


def test_a_skipped_records_reason_has_room_on_a_phone(serve, open_address, bpe):
    name = write_jsonl(f"{'a_long_name_' * 5}.jsonl", ["text", {"other": 1}])
    page = open_address(f"{serve(prepare(name, bpe, on_error='skip')).url}#page=summary", 375)
    reason = page.get_by_text("The fields are other")
    reason.scroll_into_view_if_needed()
    expect(reason).to_be_in_viewport(ratio=0.99)
    assert reason.bounding_box()["width"] > 250


def test_a_corpus_on_s3_from_a_phrase_to_its_line(s3, open_page, bpe):
    Path("a.txt").write_text("\n".join([*sentences(299), "a QQQ here", *sentences(50)]))
    prepare("a.txt", bpe, "s3://texts/corpus")
    Path("a.txt").unlink()
    page = open_page("s3://texts/corpus", seq_len=256)
    assert search(page, "a qqq", "1 result")[0].endswith("a.txt, line 300")
    page.click(".entry")
    assert found(page) == "a QQQ"
    expect(page.locator("#inspector")).to_contain_text("a.txt, line 300")
    page.click("#tab-summary")
    expect(page.locator(".tile").first).to_contain_text("Documents1")
