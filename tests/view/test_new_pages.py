"""Runs side by side, samples, long runs, curation, and the token."""

import json
import shlex
from functools import partial
from pathlib import Path

import pytest
from playwright.sync_api import expect
from ranks import Job
from support import cli, files_in, prepare, prose, sentences, write_jsonl
from training import metrics, train

import corpusmill

pytestmark = pytest.mark.viewer


def test_runs_are_compared(serve, visit, corpus_path, prose_file, unigram):
    train(corpus_path, out="a", steps=6, eval_every=3)
    train(corpus_path, out="b", steps=4, lr=0.003)
    train(prepare(prose_file, unigram), out="c", steps=4)
    corpusmill.eval(["a", "b"], text=write_jsonl("test.jsonl", sentences(9)), quiet=True)
    for visitor in visit(serve(["a", "b"])):
        visitor.sees("in nats per token")
        settings = visitor("[aria-label='Settings that differ']")
        expect(settings.locator("tr:has(td:text-is('lr')) td").last).to_have_text("0.003")
        expect(settings).not_to_contain_text("seq_len")
        visitor.sees("test.jsonl", "[aria-label=Scores]")
        visitor.check_width("two-runs")
    link, status = (visitor(f".runs {part}").first.element_handle() for part in ("a", ".status"))
    visitor.page.wait_for_function("status => !status.isConnected", arg=status)
    assert link.evaluate("link => link.isConnected")
    for visitor in visit(serve(["a", "b", "c"])):
        visitor.sees("in bits per byte")
        visitor.sees("each is validated on other text")
        visitor.choose("#by", "tokens")
        visitor.sees("by tokens")
        chart, last = "svg[aria-label='Validation loss']", metrics("c")[-1]
        if visitor.kind == "keyboard":
            visitor.activate(chart, "ArrowUp")
        else:
            visitor(f"{chart} .dot.run-2").last.hover(force=True)
        visitor.sees(f"c: {last['val_bits_per_byte']:.3f} at {last['tokens']} tokens")
        visitor.choose("#by", "hours")
        visitor.sees("by hours")
        visitor.check_width("three-runs")
        visitor.activate("#run-1")
        visitor.sees("Step4of 4")
        visitor.enter("#step", 2)
        visitor.sees(f"loss {metrics('b')[1]['loss']:.3f}")


def test_a_long_run_keeps_its_dips_and_its_start(serve, visit, corpus_path):
    train(corpus_path, steps=1)
    line = {name: metrics()[0][name] for name in ("loss", "lr")} | {"tokens_per_second": 900.0}
    lines = [line | {"step": step, "val_loss": 9 - step / 1000} for step in range(1, 5001)]
    lines[3210]["tokens_per_second"] = 7.0
    write_jsonl("run/metrics.jsonl", lines)
    for visitor in visit(serve("run")):
        lowest = """line => {
            const point = [...line.points].reduce((a, b) => (b.y > a.y ? b : a));
            const { x, y } = point.matrixTransform(line.getScreenCTM());
            return [x, y];
        }"""
        visitor("[aria-label=Speed]").scroll_into_view_if_needed()
        visitor.page.mouse.move(*visitor("[aria-label=Speed] .curve").evaluate(lowest))
        visitor.sees("Step 3,211: 7 tokens a second")
        visitor.reach("svg[aria-label=Loss]")
        for key in ("ArrowDown", "Home"):
            visitor.page.keyboard.press(key)
        visitor.sees("Step 1: 8.999")
        visitor.page.keyboard.press("Enter")
        expect(visitor("a.entry")).to_have_count(4)


def test_a_run_of_two_ranks_with_its_batches_and_samples(serve, visit, corpus_path):
    Job(partial(train, corpus_path, "bert", steps=3, parallel="ddp", precision="fp32")).results()
    (line,) = map(json.loads, Path("run/samples.jsonl").read_text().splitlines())
    for visitor in visit(serve("run")):
        visitor.sees("Finished", ".state")
        visitor.choose("#prompt", "2")
        wrong = [
            p["original"]
            for p in line["samples"][1]
            if p.get("original", "") not in ("", p["text"])
        ]
        expect(visitor(".samples ins")).to_have_text(wrong)
        visitor.enter("#step", 3)
        expect(visitor("a.entry")).to_have_count(4)


def test_runs_of_finetune_and_of_dpo(serve, visit, run_of, bpe):
    rows = [{"text": text, "label": len(text) % 2} for text in sentences(40)]
    corpusmill.finetune(
        run_of("bert"), write_jsonl("in.jsonl", rows), "classify", "tuned", quiet=True, epochs=1
    )
    for visitor in visit(serve("tuned")):
        visitor.sees("accuracy", "[aria-label=Scores]")
    pairs = [{"prompt": f"{n}:", "chosen": "the class", "rejected": "a name"} for n in range(60)]
    options = {"init": run_of("gpt2"), "steps": 2, "batch_size": 2, "seq_len": 48, "quiet": True}
    corpusmill.train(prepare(pairs, bpe), out="dpo", **options)
    for visitor in visit(serve("dpo"), "step=1"):
        expect(visitor(".samples small")).to_have_text(["Step 2", "Step 0"])
        visitor.activate("a.entry")
        visitor.sees("a name", "[data-side='1']")


def test_a_threshold_is_moved_and_its_command_keeps_as_many(serve, visit, bpe):
    original = max(prose()[:200], key=len)
    texts = [*prose()[:200], original.replace(" the ", " <b>zebra</b> ", 1)]
    prepare(write_jsonl("in.jsonl", texts), bpe, "my corpus")
    visitors = visit(serve("my corpus"), "page=curation")
    for visitor in visitors:
        visitor.sees("Nothing has been measured yet. Run corpusmill curate")
    corpusmill.curate("my corpus", quiet=True, workers=1)
    before = files_in("my corpus")
    for visitor in visitors:
        visitor.page.reload()
        visitor.check_width("curation")
        visitor.sees("zebra", "#clusters ins")
        visitor.sees("the", "#clusters del")
        visitor.activate("#rules", "Space")
        expect(visitor("#command")).not_to_contain_text("--rules")
        visitor.enter("#limit", 30)
        visitor.sees("min-words=30", "#command")
        if visitor.kind == "keyboard":
            visitor.activate("#slider", "ArrowRight")
            visitor.sees("min-words=50", "#command")
        else:
            visitor("#slider").click()
            expect(visitor("#command")).not_to_contain_text("min-words=30")
        limit = float(visitor("#limit").input_value())
        for side, is_right in (("beyond", float.__lt__), ("within", float.__ge__)):
            values = visitor(f"section:has-text('Just {side}') li strong").all_text_contents()
            assert values
            assert all(is_right(float(value), limit) for value in values)
        visitor.activate("#attribute-max-word-length")
        visitor.sees("its words are too long")
        visitor.enter("#limit", "4,5")
        visitor.sees("max-word-length=4.5", "#command")
    assert files_in("my corpus") == before
    for visitor in visitors[1:]:
        result = json.loads(
            cli(*shlex.split(visitor("#command").text_content())[1:], "--json").stdout
        )
        assert 0 < result["documents"] < 200
        expect(visitor(".tile strong")).to_have_text(
            [f"{result[n]:,}" for n in ("documents", "tokens")]
        )


def test_the_page_works_with_its_token(serve, visit, corpus_path):
    for visitor in visit(serve(corpus_path, token=True)):
        visitor.activate("#tab-summary")
        visitor.sees("Bytes per token")
