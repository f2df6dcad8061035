"""An open page follows its folder, and says so when the run or the viewer is dead."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from forks import in_a_process
from playwright.sync_api import expect
from support import prepare, sentences, wait_for, write_jsonl
from training import pretrain_slowly, steps_logged, train

import corpusmill

pytestmark = pytest.mark.viewer


def test_a_corpus_that_is_prepared_again(serve, visit, bpe, wordpiece):
    visitors = visit(serve(prepare([{"text": "the first class"}], bpe), seq_len=32))
    for visitor in visitors:
        visitor.search("second")
        visitor.sees("Nothing found")
    prepare([{"text": "the second name"}], wordpiece)
    for visitor in visitors:
        visitor.sees("1 result")
        visitor.sees("has changed", "#notice")
        visitor.activate(".entry")
        visitor.sees("[CLS]")
        expect(visitor("#objective")).to_have_value("mlm")
    shutil.rmtree("corpus")
    for visitor in visitors:
        visitor.sees("corpus does not exist")
    prepare([{"text": "a third"}], bpe)
    for visitor in visitors:
        visitor.sees("a third")


def test_hdf5_that_is_exported_again_with_another_tokenizer(serve, visit, bpe, wordpiece):
    def export(text, tokenizer):
        corpus = prepare([{"text": text}], tokenizer)
        corpusmill.export(corpus, "hdf5", "out", seq_len=16, objective="causal", quiet=True)

    export("the first class", bpe)
    visitors = visit(serve("out"))
    export("the second name", wordpiece)
    for visitor in visitors:
        visitor.sees("the second name")
        visitor.page.reload()
        visitor.sees("the second name")


def test_a_run_that_is_started_over(serve, visit, bpe, corpus_path):
    train(corpus_path, steps=4)
    visitors = visit(serve("run"), "step=1")
    shutil.rmtree("run")
    train(prepare(write_jsonl("other.jsonl", sentences(99)), bpe), steps=2, batch_size=3)
    for visitor in visitors:
        expect(visitor("a.entry:has-text('other.jsonl')")).to_have_count(3)
        visitor.sees("Step2of 2")


def test_a_run_is_followed_from_preparing_until_it_is_killed(serve, visit):
    write_jsonl("in.jsonl", sentences(300))
    process = in_a_process(pretrain_slowly)
    try:
        assert wait_for(Path("prepared").exists, process.is_alive)
        visitors = visit(serve("run"))
        for visitor in visitors:
            visitor.sees("Preparing", ".state")
        Path("go").touch()
        for visitor in visitors:
            visitor.sees("Training", ".state")
            visitor.sees("tokens a second", ".tiles")
            visitor.sees("% of the budget of 10 min")
            expect(visitor("#notice")).to_be_empty()
            visitor.check_width("training")
        Path("go").unlink()
        step = steps_logged() + 3
        for visitor in visitors:
            visitor.enter("#step", step)
            visitor.sees("not reached yet")
        Path("go").touch()
        for visitor in visitors:
            visitor.sees("loss ", "h2:has(#step)")
        os.kill(process.pid, signal.SIGKILL)
        for visitor in visitors:
            visitor.sees("Killed", ".state")
            visitor.sees("s ago", ".status")
            expect(visitor(".tiles")).not_to_contain_text("tokens a second")
    finally:
        process.kill()
        process.join()


def test_a_run_that_stops_and_finishes_and_a_viewer_that_goes(serve, visit, corpus_path):
    go_on = partial(train, corpus_path, steps=4)
    go_on(callback=lambda line: line["step"] < 2)
    visitors = visit(viewer := serve("run"))
    for visitor in visitors:
        visitor.sees("Stopped", ".state")
    go_on()
    for visitor in visitors:
        visitor.sees("Finished", ".state")
        expect(visitor(".samples small")).to_have_text(["Step 4", "Step 2"])
    viewer.close()
    for visitor in visitors:
        visitor.sees("The viewer has stopped", "[role=alert]")
        visitor.sees("Unknown", ".state")
        visitor.check_width("viewer-gone")
    serve("run", port=viewer.port)
    for visitor in visitors:
        visitor.sees("Finished", ".state")
        expect(visitor("[role=alert]")).to_have_count(0)


def test_the_advice_on_a_moved_corpus_can_be_followed(serve, visit, bpe):
    train(prepare(write_jsonl("in.jsonl", sentences(99)), bpe), steps=2)
    visitors = visit(serve("run"), "step=1")
    Path("elsewhere").mkdir()
    Path("corpus").rename("elsewhere/moved")
    for visitor in visitors:
        visitor.sees("--corpus NEW_PLACE")
        visitor.sees("Step2of 2")
    for visitor in visit(serve("run", corpus="elsewhere/moved"), "step=1"):
        visitor.activate("a.entry")
        visitor.sees("in.jsonl, line")


def test_an_address_holds_all_of_its_layout(serve, visit, corpus_path):
    options = {"seq_len": 64, "objective": "mlm", "seed": 3, "min_tokens": 90}
    expected = corpusmill.open(corpus_path).rows(**options)[1]["input_ids"]
    other = serve(corpus_path, mask_probability=0.5)
    for visitor in visit(serve(corpus_path, **options)):
        visitor.activate("[title='Next row']")
        visitor.page.wait_for_selector(".sequences[data-row='1']")
        fragment = visitor.page.url.partition("#")[2]
    for visitor in visit(other, fragment):
        expect(visitor(".input-id")).to_have_text(list(map(str, expected)))
