"""A run's page says how it began and why it ended, and runs of every kind compare."""

import operator
import shutil
import threading
from functools import partial
from pathlib import Path

import pytest
from endings import paused, train_after_a_slow_start
from playwright.sync_api import expect
from ranks import Job
from searching import embed, pairs, write_pairs
from support import ROOT, prepare, refusal, sentences, wait_for, write_jsonl
from training import metrics, options_for, train

import corpusmill
from corpusmill._view import target

pytestmark = pytest.mark.viewer

TUNING = {"quiet": True, "epochs": 1, "precision": "fp32"}


def sees(page, selector, text):
    expect(page.locator(selector).first).to_contain_text(text)


def cells(page, table, row):
    return page.locator(f"[aria-label='{table}'] tr:has(td:text-is('{row}')) td + td")


def labelled(name, label, seed=0):
    return write_jsonl(name, [{"text": text, "label": label(text)} for text in sentences(40, seed)])


def has_class(text):
    return "yes" if "class" in text else "no"


@pytest.fixture(scope="module")
def classifier(run_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    corpusmill.finetune(
        run_of("bert"), labelled(folder / "in.jsonl", has_class), out=folder / "run", **TUNING
    )
    return folder / "run"


def test_a_failure_has_the_terminals_error(open_page, short_corpus):
    said = refusal(train, short_corpus, lr=1e9, steps=40, checkpoint_every=1, precision="fp32")
    page = open_page("run")
    sees(page, ".state", "Failed")
    expect(page.locator(".why")).to_have_text(said.replace("`", ""))
    sees(page, ".checkpoint", f"Its last checkpoint is of step {metrics()[-1]['step']}.")

    path = write_jsonl("Ali`nin <b>'.jsonl", sentences(50))
    path.write_text(path.read_text() + '{"text": "broken\n')
    said = refusal(corpusmill.pretrain, path, "gpt2", "broken", **options_for("gpt2", workers=1))
    assert "line 51" in said
    page = open_page(["broken", "run"])
    expect(page.locator(".state")).to_have_text(["Failed", "Failed"])
    expect(page.locator(".why").first).to_have_text(said)
    sees(page, ".checkpoint", "It has no checkpoint.")
    page.click("#run-0")
    expect(cells(page, "Settings", "inputs")).to_have_text(str(path))
    expect(cells(page, "Settings", "revision")).to_have_count(0)


def test_a_run_is_viewed_before_its_command_has_started(
    serve, open_address, short_corpus, monkeypatch
):
    viewers, has_looked, look = [], threading.Event(), target._is_not_there_yet
    monkeypatch.setattr(target, "_PATIENCE", 120)
    monkeypatch.setattr(target, "_is_not_there_yet", lambda x: (look(x), has_looked.set())[0])
    threading.Thread(target=lambda: viewers.append(serve("run"))).start()
    has_looked.wait()
    with paused(train_after_a_slow_start, short_corpus):
        wait_for(lambda: viewers)
        page = open_address(viewers[0].url)
        sees(page, ".state", "Starting")
    sees(page, ".state", "Killed")
    sees(page, ".checkpoint", "It has no checkpoint.")
    train(short_corpus, budget="150s", time_limit="1s")
    sees(page, ".state", "Time limit")
    sees(page, ".budget", "of the budget of 2 min 30 s.")


def test_an_extended_run_under_the_mouse(open_page, short_corpus):
    train(short_corpus, steps=10, checkpoint_every=1)
    corpusmill.eval("run", text=write_jsonl("test.jsonl", sentences(9)), quiet=True)
    page, before = open_page("run"), metrics()
    sees(page, ".state", "Finished")

    def point_at(chart, step):
        curve = page.locator(f"svg[aria-label='{chart}'] .curve").first
        curve.scroll_into_view_if_needed()
        place = """(line, step) => {
            const { x, y } = line.points[step - 1].matrixTransform(line.getScreenCTM());
            return [x, y];
        }"""
        page.mouse.move(*curve.evaluate(place, step))
        return page.locator(f"section:has(svg[aria-label='{chart}']) .readout")

    def reading(readout):
        return float(readout.text_content().partition(": ")[2])

    assert reading(point_at("Gradient norm", 4)) == pytest.approx(before[3]["grad_norm"], abs=1e-3)
    assert reading(point_at("Learning rate", 10)) == pytest.approx(before[9]["lr"], rel=0.01)
    readout, expected = point_at("Loss", 3), f"Step 3: {before[2]['loss']:.3f}"
    expect(readout).to_have_text(expected)

    train(short_corpus, steps=16)
    sees(page, ".tiles", "Step16of 16")
    sees(page, ".state", "Finished")
    expect(readout).to_have_text(expected)
    # The earlier decay is gone from the curve, and the score is of weights that the run gave up.
    assert metrics()[9]["lr"] > 2 * before[9]["lr"]
    assert reading(point_at("Learning rate", 10)) == pytest.approx(metrics()[9]["lr"], rel=0.01)
    expect(page.locator("[aria-label=Scores] td").last).to_have_text("10 of 10")


def test_a_run_on_two_ranks_stops_and_fails(open_page, short_corpus):
    call = partial(train, short_corpus, steps=40, parallel="ddp", precision="fp32")
    ((stopped, _), (said, _)) = Job(
        partial(call, out="stopped", callback=operator.not_),  # It is False for any line.
        partial(refusal, call, out="failed", lr=1e9),
    ).results()
    page = open_page(["stopped", "failed"])
    expect(page.locator(".state")).to_have_text(["Stopped", "Failed"])
    sees(page, ".why", f"Stopped after step {stopped['step']} of 40, as its callback asked.")
    expect(page.locator(".why").last).to_have_text(said.replace("`", ""))
    page.click("#run-0")
    sees(page, ".checkpoint", "Its last checkpoint is of step 1.")
    sees(page, ".tiles", f"Loss{metrics('stopped')[0]['loss']:.3f}")


def test_how_runs_began_with_four_in_view(open_page, run_of, corpus_path, short_corpus):
    base = str(run_of("gpt2"))
    kept = corpusmill.curate(short_corpus, "kept", threshold="min-words=60", workers=1, quiet=True)
    train("kept", out="scratch", steps=2)
    usual = {"steps": 2, "quiet": True, "batch_size": 4}
    for start in ("init", "transfer", "branch"):
        corpusmill.train(corpus_path, out=start, **usual | {start: base})
    page = open_page(["scratch", "init", "transfer", "branch"])
    starts = cells(page, "Settings that differ", "Started from")
    expect(starts).to_contain_text(
        ["(from scratch)", f"(--init {base})", f"(--transfer {base})", f"(--branch {base})"]
    )
    for width in (375, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        box = page.locator("[aria-label='Settings that differ']")
        assert box.evaluate("box => box.scrollWidth <= box.clientWidth")
    sees(page, "[aria-label=Scores]", "corpusmill eval scratch init transfer branch --text FILE")
    last = metrics("scratch")[-1]
    sees(page, ".final", f"validation loss {last['val_loss']:.3f} nats per token, at step 2")
    page.click("#run-0")
    curation = cells(page, "How it began", "Curation")
    expect(curation).to_contain_text(f"min-words=60 kept {kept['documents']} of 100 documents")


def test_files_of_one_name_each_have_their_scores(open_page, run_of, classifier):
    shutil.copytree(run_of("gpt2"), "run")
    shutil.copytree(classifier, "tuned")
    for seed, folder in enumerate("ab"):
        texts = sentences(20, seed)
        write_jsonl(f"{folder}/pairs.jsonl", [{"good": x, "bad": x[::-1]} for x in texts])
        labelled(f"{folder}/test.jsonl", has_class, seed + 1)
    files = {kind: [f"{folder}/{kind}.jsonl" for folder in "ab"] for kind in ("pairs", "test")}
    corpusmill.eval("run/checkpoints/step-00000002", pairs=files["pairs"][0], quiet=True)
    for run, kind, amount in (("run", "pairs", "20 minimal pairs"), ("tuned", "test", "40 texts")):
        (found,) = corpusmill.eval(run, **{kind: files[kind]}, quiet=True)["models"]
        page = open_page(run)
        for name, score in zip(files[kind], found[kind], strict=True):
            rows = page.locator(f"[aria-label=Scores] tr:has-text('{name}, {amount}')")
            expected = [f"{score['accuracy']:.1%}", f"{score.get('baseline', 0.5):.1%} ("]
            expect(rows.filter(has_text="accuracy").locator("td")).to_contain_text(expected)
            expect(rows.filter(has_text="accuracy")).to_have_count(1)
        assert f"`{kind}.jsonl` (2), {amount}" in Path(run, "model/README.md").read_text()
    expect(cells(page, "Settings", "size")).to_have_text("3 × 64 (layers × width)")
    expect(cells(page, "Settings", "packing")).to_have_count(0)


def test_a_classifier_leaves_the_others_in_bits_per_byte(
    open_page, run_of, classifier, prose_file, unigram
):
    train(prepare(prose_file, unigram), out="other", steps=2)
    runs = [run_of("gpt2"), "other", classifier]
    page = open_page(runs)
    bits = page.locator("section:has(h2:has-text('Validation loss in bits per byte'))")
    expect(bits.locator(".curve")).to_have_class(["curve run-0", "curve run-1"])
    own = page.locator("section:has(h2:has-text('Validation loss in nats per text'))")
    expect(own.locator(".curve")).to_have_class(["curve run-2"])
    figures = [f"{metrics(run)[-1]['val_bits_per_byte']:.3f} bits per byte" for run in runs[:2]]
    accuracy = f"validation accuracy {metrics(classifier)[-1]['val_accuracy']:.3f}"
    expect(page.locator(".final")).to_contain_text([*figures, accuracy])


@pytest.mark.parametrize(("task", "key"), [("regress", "spearman"), ("embed", "mrr")])
def test_runs_for_numbers_and_for_search(open_page, run_of, task, key):
    write_pairs("train.csv", pairs(60))
    labelled("in.jsonl", lambda text: len(text) / 7)
    regress = partial(corpusmill.finetune, file="in.jsonl", task="regress", **TUNING)
    tune = partial(embed, epochs=1) if task == "embed" else regress
    results = [tune(run_of("bert"), out=out, lr=lr) for out, lr in (("a", 1e-3), ("b", 1e-4))]
    page = open_page(["a", "b"])
    expect(page.locator(f"svg[aria-label='Validation {key}' i] .curve")).to_have_count(2)
    row = page.locator("[aria-label=Scores] tbody tr").filter(has_text=key)
    expect(row.locator("strong")).to_contain_text([f"{x[key]:.3f}" for x in results])
    expect(row.locator("small")).to_contain_text([f"baseline {x['baseline']:.3f}" for x in results])
    page.click("#run-1")
    row = page.locator("[aria-label=Scores] tbody tr").filter(has_text=key)
    expect(row).to_contain_text(f"{results[1]['baseline']:.3f} ({results[1]['baseline_name']})")
    expect(page.locator(f"svg[aria-label='Validation {key}' i] .dot").first).to_be_visible()


def test_corpora_that_have_moved_or_are_gone(open_page, serve, bpe):
    for seed, name in enumerate(("first", "second", "unrelated")):
        prepare(write_jsonl(f"{name}.jsonl", sentences(60, seed)), bpe, name)
    train(["first", "second"], steps=2)
    assert "--corpus nowhere does not exist" in refusal(serve, "run", corpus="nowhere")
    assert "--corpus run is not a corpus" in refusal(serve, "run", corpus="run")
    assert "--corpus unrelated has other documents" in refusal(serve, "run", corpus="unrelated")
    Path("second").rename("renamed")
    sees(open_page("run", "page=rows&file=1"), "main", "renamed: second.jsonl, line")
    shutil.rmtree("first")
    page = open_page("run", "page=rows&file=1")
    sees(page, "main", "renamed: second.jsonl, line")
    sees(open_page("run", "page=summary&file=1"), ".tiles", "60")
    page = open_page("run", "page=search&text=class")
    sees(page, ".entry", "second.jsonl")
    sees(page, "main", "no longer in first")
    expect(page.locator("main")).not_to_contain_text("No step of this run")
    page = open_page("run", "page=rows&file=0")
    sees(page, "main", "no longer in first")
    page.select_option("#file", label="renamed")
    sees(page, "main", "renamed: second.jsonl, line")


def test_the_runs_of_the_first_release_open_and_compare(open_page):
    shutil.copytree(ROOT / "tests/fixtures/20a5978", ".", dirs_exist_ok=True)
    page = open_page(["curated", "base", "branch", "lora", "dpo", "finetune", "budget", "mixture"])
    sees(page, ".why", "It has not recorded why it ended.")
    sees(page, ".checkpoint", "Its last checkpoint is of step 6.")
    expect(page.locator(".final")).to_contain_text(["loss"] * 8)
    page.click("#run-0")
    expect(cells(page, "How it began", "Curation")).to_contain_text("--near-duplicates")
