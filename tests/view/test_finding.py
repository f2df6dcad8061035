"""The page finds the text that is there, shows all of it, and leads to the steps that had it."""

import re
import unicodedata
from pathlib import Path

import pytest
from modelzoo import configure, read_hdf5
from playwright.sync_api import expect
from support import chunks_in, flip_a_byte, prepare, reference, sentences, write_jsonl
from training import train

import corpusmill
from corpusmill._train.step import Trainer

pytestmark = pytest.mark.viewer
PHRASE = "the name of a class is not the value of the object"


def found(visitor):
    visitor.page.wait_for_selector(".word.found")
    return "".join(visitor(".word.found").all_text_contents()).replace("·", " ").strip()


def test_unknown_and_decomposed_letters(serve, visit):
    write_jsonl("known.jsonl", [f"{text} Türkiye nin" for text in sentences(99)])
    texts = ["Bu Türkiye’nin dili", unicodedata.normalize("NFD", "bir çözüm")]
    for kind in ("bpe", "wordpiece"):
        corpusmill.train_tokenizer("known.jsonl", kind, kind=kind, vocab_size=320, quiet=True)
        corpus = prepare([{"text": text} for text in texts], kind, f"{kind}-corpus")
        for visitor in visit(serve(corpus, seq_len=64)):
            for text in ("Türkiye'nin", "bir çözüm", "Türkiye’nin"):
                visitor.search(text)
                visitor.sees("1 result")
            if kind == "wordpiece":
                visitor.sees("stores ’ as its unknown token")


def test_a_phrase_is_marked_whole_and_nothing_is_faded(serve, visit, bpe):
    text = f"{'x' * 16} {'internationalization ' * 9}{PHRASE} and more"
    for visitor in visit(serve(prepare([{"text": text}], bpe))):
        visitor.search(PHRASE)
        expect(visitor("mark")).to_be_in_viewport(ratio=0.99)
        visitor.check_width("results")
        visitor.activate(".entry")
        assert found(visitor) == PHRASE
        expect(visitor(".word.found").last).to_have_css("opacity", "1")


@pytest.mark.parametrize("objective", ["causal", "mlm"])
def test_hdf5_with_masks_and_across_a_rows_end(serve, visit, wordpiece, objective):
    corpus = prepare([{"text": f"list list list list {PHRASE}"}], wordpiece)
    options = {"seq_len": 12, "objective": objective, "mask_probability": 0.5, "quiet": True}
    corpusmill.export(corpus, "hdf5", "out", **options)
    assert len(read_hdf5("out")["data"]) > 1
    for visitor in visit(serve("out")):
        visitor.search(PHRASE)
        visitor.sees(PHRASE, "mark")
        visitor.activate(".entry")
        assert found(visitor)


def test_a_damaged_file_or_chunk_spoils_only_itself(serve, visit, bpe):
    texts = ["a needle", *sentences(400), "a needle too"]
    processing = {"read_chunk_size": 8, "write_chunk_size": 40}
    corpusmill.cerebras(configure(bpe, texts, processing=processing), quiet=True)
    Path("output/output_chunk_1_0.h5").write_bytes(b"\x89HDF")
    corpus = prepare(write_jsonl("in.jsonl", texts), bpe, chunk_size="4kB")
    middle = list(corpus._documents.manifest.chunks())[1].name
    flip_a_byte(next(path for path in chunks_in() if path.name == middle))
    for target in ("output", "corpus"):
        for visitor in visit(serve(target), "page=search&text=needle"):
            visitor.sees("2 results in what could be read")
            visitor.sees("Not searched: ")


def test_every_invisible_character_has_a_sign(serve, visit, bpe):
    codes = [0xE0041, 0x061C, 0x200C, 0x200D, 0x3164, 0xFE0F, 0x2800, 0x3000, 0x180E]
    corpus = prepare([{"text": "a".join(map(chr, codes))}], bpe)
    for visitor in visit(serve(corpus, seq_len=64)):
        visitor.sees("a".join(f"⟨{code:04X}⟩" for code in codes), ".line")


def test_any_token_of_either_side_is_a_few_keys_away(serve, visit, bpe):
    corpus = prepare([{"prompt": "0:", "chosen": "1" * 950, "rejected": "2" * 950}], bpe)
    for visitor in visit(serve(corpus)):
        if visitor.kind == "keyboard":
            for key in ("t", "9", "0", "0", "Enter", "Escape", "Shift+PageDown", "Shift+ArrowDown"):
                visitor.page.keyboard.press(key)
        else:
            visitor(".sequence[data-side='1'] .word").first.click()
            visitor.enter("#token", 1000)
        expect(visitor("[data-side='1'] .cell.selected")).to_have_attribute("data-at", "1000")


def test_a_mixture_from_a_hit_to_the_steps_that_trained_on_it(serve, visit, bpe, monkeypatch):
    web = prepare(write_jsonl("in.jsonl", sentences(60)), bpe, "web")
    books = prepare(write_jsonl("in.jsonl", ["QQQ is here", *sentences(4, seed=1)]), bpe, "books")
    steps, step, mark = [], Trainer.step, reference(bpe).token_to_id("Q")

    def noting(self, batch, number, *rest):
        steps.extend([number] * int((batch["input_ids"] == mark).any(dim=1).sum()))
        return step(self, batch, number, *rest)

    monkeypatch.setattr(Trainer, "step", noting)
    options = {"steps": 24, "validation_fraction": 0}
    train({web.path: 0.75, books.path: 0.25}, callback=lambda line: line["step"] < 14, **options)
    assert len(steps) > 1
    for visitor in visit(serve("run"), "step=2"):
        expect(visitor("[aria-label=Mixture] td:nth-child(2)")).to_have_text(["75.0%", "25.0%"])
        for name, rows in (("web", 3), ("books", 1)):
            expect(visitor(f"a.entry:has-text('{name}: in.jsonl')")).to_have_count(rows)
        visitor.check_width("mixture")
        visitor.search("QQQ is")
        visitor.sees("books: in.jsonl, line 1")
        expect(visitor(".steps span:has-text('Trained') a")).to_have_text(list(map(str, steps)))
        visitor.sees("Due at step")
        visitor.check_width("steps")
        visitor.activate(".steps a >> nth=1")
        assert found(visitor) == "QQQ is"
        visitor.sees(f"Batch of step {steps[1]}", "#toolbar")
        visitor.sees("books: in.jsonl, line 1", "#inspector")


def test_a_corpus_on_s3(s3, serve, visit, bpe):
    url = "s3://texts/corpus"
    prepare(write_jsonl("in.jsonl", [*sentences(50), PHRASE]), bpe, url)
    corpusmill.curate(url, quiet=True, workers=1)
    visitors = visit(serve(url, seq_len=256))
    for visitor in visitors:
        visitor.search(PHRASE)
        visitor.activate(".entry")
        assert found(visitor) == PHRASE
        visitor.activate("#tab-curation")
        visitor.sees(re.compile(f"curate {url} .* --out {url}-kept"), "#command")
        visitor.activate("#tab-summary")
    prepare(write_jsonl("in.jsonl", sentences(7)), bpe, url)
    for visitor in visitors:
        visitor.sees("Documents7")
