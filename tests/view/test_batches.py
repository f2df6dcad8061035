"""A run's batches in a real browser: its spikes, and each kind of row as training got it."""

import itertools
import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from drawn_rows import assert_shows, cells, seen_from
from playwright.sync_api import expect
from spiking import BAD_LINE, batches_of, recorded, train_on_a_bad_text, with_a_bad_text
from support import prepare, reference, sentences, write_jsonl
from training import train

from corpusmill._run.spikes import mean_loss
from corpusmill._train.step import Trainer

pytestmark = pytest.mark.viewer


@pytest.fixture(scope="module")
def spiked(tmp_path_factory, bpe):
    """Give a run with one bad document, and its highest spike."""
    folder = tmp_path_factory.mktemp("spiked")
    corpus = prepare(write_jsonl(folder / "in.jsonl", with_a_bad_text()), bpe, folder / "corpus")
    train_on_a_bad_text(corpus, folder / "run")
    of_loss = [spike for spike in recorded(folder / "run") if "loss" in spike["jumps"]]
    return folder / "run", max(of_loss, key=lambda spike: spike["jumps"]["loss"]["value"])


def test_a_spike_leads_to_the_bad_document(serve, visit, spiked):
    run, spike = spiked
    means = sorted(map(mean_loss, spike["rows"]), reverse=True)
    for visitor in visit(serve(run)):
        for name, title in (("grad_norm", "Gradient norm"), ("loss", "Loss")):
            marks = visitor(f'svg[aria-label="{title}"] .spike')
            steps = marks.evaluate_all("marks => marks.map(mark => +mark.dataset.step)")
            assert steps == [each["step"] for each in recorded(run) if name in each["jumps"]]
        if visitor.kind == "mouse":
            marks.nth(steps.index(spike["step"])).click(force=True)
        else:
            visitor.activate(f"#spike-{spike['step']}")
        visitor.sees("measured again without dropout just after this step", ".about-spike")
        expect(visitor(".row-loss")).to_have_text([f"{mean:.3f}" for mean in means])
        visitor.sees(f"in.jsonl, line {BAD_LINE}", "a.entry")
        visitor.check_width("spike")
        visitor.activate("a.entry")
        heading = visitor(f".text .source:has-text('line {BAD_LINE}')")
        loss = re.search(r"loss ([\d.]+) after this step", heading.text_content())[1]
        assert float(loss) >= round(means[0], 3) > spike["jumps"]["loss"]["value"]


def test_a_jump_of_the_gradient_alone_is_a_spike(open_page, short_corpus, monkeypatch):
    real, calls = Trainer.clip_gradients, itertools.count(1)
    monkeypatch.setattr(
        Trainer, "clip_gradients", lambda s: real(s) * (1 + 99 * (next(calls) == 13))
    )
    train(short_corpus, "bert", steps=14, precision="fp32", kernels="reference")
    page = open_page("run")
    expect(page.locator("svg[aria-label=Loss] .spike[data-step='13']")).to_have_count(0)
    page.click("svg[aria-label='Gradient norm'] .spike[data-step='13']", force=True)
    expect(page.locator(".about-spike")).to_contain_text("A spike: the gradient's norm from about")
    expect(page.locator(".row-loss")).to_have_count(4)


def test_a_spike_without_losses_says_why(open_page, spiked):
    run, spike = spiked
    shutil.copytree(run, "run")
    skipped = {name: spike[name] for name in ("step", "jumps")} | {"why_no_rows": "it snowed"}
    of_another_time = spike | {"jumps": {"loss": {"level": 1, "value": 9}}}
    for line, why in ((skipped, "as it snowed"), (of_another_time, "has no record of them")):
        Path("run/spikes.jsonl").write_text(json.dumps(line, separators=",:") + "\n")
        page = open_page("run", f"step={spike['step']}")
        expect(page.locator(".about-spike")).to_contain_text(why)
        expect(page.locator("a.entry small")).to_contain_text([f"Row {n} ·" for n in range(4)])
        expect(page.locator(".row-loss")).to_have_count(0)


def test_every_document_of_every_row_is_named(open_page, bpe):
    texts = [f"name {n}" for n in range(1, 801)]
    corpus = prepare(write_jsonl("in.jsonl", texts), bpe)
    call = partial(train, corpus, steps=1, batch_size=40, packing="best-fit", precision="fp32")
    rows, page = batches_of(call)[1], open_page("run", "step=1")
    page.click("text=More rows")
    expect(page.locator("a.entry")).to_have_count(40)
    expect(page.get_by_text("More rows")).to_be_hidden()
    decode = reference(bpe).decode
    for row, item in zip(rows, page.locator("li:has(a.entry)").all_text_contents(), strict=True):
        lines = re.findall(r"name (\d+)", decode(row["input_ids"].tolist()))
        assert re.findall(r"line (\d+)", item) == lines
        assert len(lines) > 3
    page.click(".documents a >> nth=-1")
    expect(page.locator("#inspector")).to_contain_text(f"in.jsonl, line {lines[-1]}")


CHATS = [
    {"messages": [{"role": role, "content": text[:30]} for role in ("user", "assistant") * 2]}
    for text in sentences(30)
]
KINDS = {
    "longformer": ([{"text": text[:40]} for text in sentences(60)], {}, {"model": "longformer"}),
    "bigbird": ([{"text": text} for text in sentences(30)], {}, {"model": "bigbird"}),
    "fim": (
        [{"text": text[:50]} for text in sentences(60)],
        {},
        {"objective": "fim", "fim_rate": 1},
    ),
    "chat": (CHATS, {"chat_template": "chatml"}, {"seq_len": 200}),
    "sheet": (
        [{"question": f"What is {n} and 1?", "answer": str(n + 1)} for n in range(30)],
        {"template": "Q: {question} A: {answer}", "train_on": "answer"},
        {},
    ),
    "dpo": (
        [{"prompt": f"{n}:", "chosen": "the class", "rejected": f"a name {n}"} for n in range(30)],
        {},
        {"model": None, "size": None},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_steps_rows_are_those_that_training_got(open_page, bpe, run_of, kind):
    records, shape, options = KINDS[kind]
    options = options | ({"init": run_of("gpt2")} if kind == "dpo" else {})
    corpus = prepare(records, bpe, **shape)
    rows = batches_of(partial(train, corpus, steps=2, batch_size=2, precision="fp32", **options))[2]
    page = open_page("run", "step=2")
    page.click("a.entry")
    for number, row in enumerate(rows):
        for side, prefix in enumerate(["chosen_", "rejected_"] if kind == "dpo" else [""]):
            assert_shows(found := cells(page, number, side), row, prefix)
        expect(page.locator(".draws")).to_have_count(0)
        if not number:
            page.keyboard.press("j")
    if kind == "fim":
        assert "<|fim_middle|>" in found["input"]
    if kind == "sheet":
        assert np.array(found["input"])[found["loss"]][0] == "·"
    if kind == "chat":
        ends = np.array(found["loss"])[np.array(found["input"]) == "<|im_end|>"].tolist()
        assert ends == [False, True] * 2 * (1 + sum(found["opens"]))
    if kind in ("longformer", "bigbird"):
        first = int(np.argmin(row["attention_mask"]))
        assert seen_from(page, 0, 1) == list(range(first if kind == "bigbird" else min(first, 33)))


def test_a_masked_runs_row_has_a_real_steps_masks_or_says_that_it_has_not(open_page, bpe):
    corpus = prepare(write_jsonl("in.jsonl", [*sentences(9), "a needle"]), bpe)
    options = {"steps": 6, "validation_fraction": 0, "precision": "fp32"}
    batches = batches_of(partial(train, corpus, "bert", **options))
    page = open_page("run", "page=search&text=needle")
    page.click("a.entry")
    for _ in ("the result", "the tab Rows"):
        link = page.locator(".steps a").first
        place = dict(re.findall(r"(step|row)=(\d+)", link.get_attribute("href")))
        expect(page.locator(".draws")).to_have_text(f"the masks of step {place['step']}")
        shown = cells(page, page.get_attribute(".sequences", "data-row"))
        assert_shows(shown, batches[int(place["step"])][int(place["row"])])
        page = open_page("run", "page=rows")
    for target, layout, words in (
        ("run", "seq_len=40", "example masks"),
        (corpus, "objective=mlm", "example masks"),
        (corpus, "objective=fim", "example middles"),
    ):
        page = open_page(target, f"page=rows&{layout}")
        expect(page.locator(".draws")).to_contain_text(words)
        expect(page.locator(".steps")).to_have_count(0)


def test_a_phone_scrolls_to_a_hit_on_the_rejected_side(serve, open_address, bpe):
    words = " ".join(sentences(9))
    corpus = prepare([{"prompt": "0:", "chosen": words, "rejected": f"{words} a needle"}], bpe)
    page = open_address(f"{serve(corpus, seq_len=900).url}#page=search&text=needle", 375)
    page.click("a.entry")
    page.wait_for_selector(".found")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert not page.locator(".hovered").count()
    for found in (".word.found", ".cell.found"):
        expect(page.locator(f"[data-side='1'] {found}").first).to_be_in_viewport(ratio=0.9)


def test_control_characters_are_shown_by_their_codes(open_page, bpe):
    train(prepare([{"text": "a\x01b\rc\x7fd\xa0e"}], bpe), steps=1, precision="fp32")
    page, shown = open_page("run", "step=1"), "a⟨0001⟩b⟨000D⟩c⟨007F⟩d⟨00A0⟩e"
    expect(page.locator("a.entry").first).to_contain_text(shown)
    page.click("a.entry")
    expect(page.locator(".line")).to_contain_text(shown)
    assert "⟨0001⟩" in cells(page)["input"]
