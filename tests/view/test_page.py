"""The viewer in a real browser."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import PIL.Image
import pytest
import yaml
from drawn_rows import assert_shows, cells, seen_from
from modelzoo import configure
from playwright.sync_api import expect
from seams import Accuracy
from support import chunks_in, flip_a_byte, hub_tokenizer, prepare, sentences, write_jsonl
from training import metrics, train

import corpusmill
from corpusmill._train.evaluators import EVALUATORS
from corpusmill._train.step import Trainer

pytestmark = pytest.mark.medium


def text_of(page, selector=".line"):
    return "".join(page.locator(selector).all_text_contents())


@pytest.mark.parametrize("objective", ["causal", "mlm", "fim"])
def test_a_row_is_the_one_that_a_model_gets(open_page, corpus_path, objective):
    page = open_page(corpus_path, f"seq_len=1500&objective={objective}&row=3")
    found, row = cells(page, 3), corpusmill.open(corpus_path).rows(1500, objective)[3]
    assert_shows(found, row)
    starts = np.flatnonzero((row["position_ids"] == 0) & (row["attention_mask"] == 1))
    assert np.flatnonzero(found["opens"]).tolist() == starts[1:].tolist()
    assert (
        found["masked"] == ((row["labels"] != -100) & (row["labels"] != row["input_ids"])).tolist()
    )
    assert seen_from(page, starts[1] + 2, 3) == list(
        range(starts[1], starts[2] if objective == "mlm" else starts[1] + 3)
    )
    assert ("<|fim_middle|>" in found["input"]) == (objective == "fim")


def test_a_chat_with_its_mask_its_source_and_a_second_cue(open_page, bpe):
    write_jsonl(
        "in.jsonl", [{"instruction": "", "output": ""}, {"instruction": "Q  1", "output": "A"}]
    )
    page = open_page(prepare("in.jsonl", bpe, chat_template="chatml"), "seq_len=40")
    assert text_of(page, ".line .loss") == "A<|im_end|>"
    page.hover(".line .loss >> nth=0")
    expect(page.locator(".cell.hovered .label")).to_have_text("A")
    for fact in ("in.jsonl, line 2", "assistant"):
        expect(page.locator("#inspector")).to_contain_text(fact)
    page.hover(".cell >> nth=0")
    expect(page.locator(".word.hovered")).to_have_text("<|im_start|>")
    assert {"↵", "·"} <= set(cells(page)["input"])
    style = "(element, name) => getComputedStyle(element)[name]"
    assert page.locator(".line .loss").first.evaluate(style, "boxShadow") != "none"
    assert "gradient" in page.locator(".cell.off").first.evaluate(style, "backgroundImage")


def test_scripts_and_markup_are_text(open_page, bpe):
    texts = [
        "IŞIK ılık 漢字 🙂 العربية",
        "<img src=x onerror=alert(1)><script>alert(2)</script>&amp;",
        "a\u202eb\x1b",
    ]
    name = write_jsonl("<b onclick=alert(3)>.jsonl", [*texts, {"<i>other</i>": 1}])
    page = open_page(prepare(name, bpe, "<u>corpus", on_error="skip"), "seq_len=200")
    page.uncheck("input[type=checkbox]")
    lines = [
        line.removeprefix("<s>").partition("</s>")[0]
        for line in page.locator(".line").all_text_contents()
    ]
    assert lines == [*texts[:2], "a⟨202E⟩b⟨001B⟩"]
    page.hover(".cell >> nth=1")
    expect(page.locator("#inspector")).to_contain_text("<b onclick=alert(3)>.jsonl, line 1")
    page.fill("[type=search]", "<script>")
    page.press("[type=search]", "Enter")
    expect(page.locator(".snippet")).to_contain_text("<script>alert(2)")
    assert page.locator("main script, main img, main b, header u").count() == 0
    page.click("#tabs >> text=Corpus")
    expect(page.locator("main")).to_contain_text("The fields are <i>other</i>")
    assert page.locator("main i, main b").count() == 0


def test_chosen_beside_rejected(open_page, bpe):
    corpus = prepare([{"prompt": "0:", "chosen": "1", "rejected": "23"}], bpe)
    page, row = open_page(corpus, "seq_len=9"), corpus.rows(9)[0]
    assert_shows(cells(page), row, "chosen_")
    assert_shows(cells(page, side=1), row, "rejected_")
    left, right = (box.bounding_box() for box in page.locator(".sequence").all())
    assert (left["y"], left["x"] < right["x"]) == (right["y"], True)


def test_images_and_paths_that_leave_their_folder(open_page, bpe):
    Path("images").mkdir()
    for name in ("images/a.png", "secret.png"):
        PIL.Image.new("RGB", (7, 3)).save(name)
    Path("images/link.png").symlink_to(Path("secret.png").absolute())
    Path("images/page.png").write_text("<svg onload=alert(1)>")
    names = ["a.png", "../secret.png", str(Path("secret.png").absolute()), "link.png", "page.png"]
    corpus = prepare(
        [{"image": name, "caption": "x"} for name in names],
        bpe,
        image_dir="images",
        image_positions=3,
    )
    page = open_page(corpus, "seq_len=64")
    page.hover(".cell.image >> nth=1")
    expect(page.locator("#inspector img")).to_have_js_property("naturalWidth", 7)
    for number, why in enumerate(
        ["outside the image folder"] * 3 + ["is not shown: only png"], start=1
    ):
        page.hover(f".word.image >> nth={number}")
        expect(page.locator("#inspector")).to_contain_text(names[number])
        expect(page.locator("#inspector figure")).to_contain_text(why)
        assert page.locator("#inspector img").count() == 0


def test_paging_layouts_and_links(open_page, corpus_path):
    page, corpus = open_page(corpus_path, seq_len=64), corpusmill.open(corpus_path)
    page.keyboard.press("ArrowRight")
    assert_shows(cells(page, 1), corpus.rows(64)[1])
    page.keyboard.press("End")
    assert_shows(cells(page, len(corpus.rows(64)) - 1), corpus.rows(64)[-1])
    page.select_option("#packing", "none")
    assert_shows(cells(page), corpus.rows(64, packing="none")[0])
    for name, value in (("seq_len", "500"), ("row", "12")):
        page.fill(f"#{name}", value)
        page.press(f"#{name}", "Enter")
    expected = corpus.rows(500, packing="none")[12]
    assert_shows(cells(page, 12), expected)
    expect(page.locator("#warnings")).to_contain_text("of all positions are padding")
    page.click(".cell[data-at='5']")
    shared = open_page(corpus_path, page.url.partition("#")[2])
    assert_shows(cells(shared, 12), expected)
    expect(shared.locator(".cell.selected")).to_have_attribute("data-at", "5")
    shared.keyboard.press("Shift+ArrowRight")
    expect(shared.locator(".cell.selected")).to_have_attribute("data-at", "6")


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
def test_a_search_leads_to_the_token(open_page, request, kind):
    texts = [*sentences(9000), "the class. Needle, it's IN here", *sentences(9, seed=1)]
    corpus = prepare(write_jsonl("in.jsonl", texts), request.getfixturevalue(kind))
    page = open_page(corpus, "seq_len=100&packing=best-fit&objective=causal")
    page.keyboard.press("/")
    page.keyboard.type("needle, it's in")
    page.keyboard.press("Enter")
    expect(page.locator("[role=status]")).to_have_text("1 result")
    page.click(".entry")
    expect(page.locator("#inspector")).to_contain_text("in.jsonl, line 9,001")
    assert page.locator(".word.selected").text_content().strip() in ("N", "Ne")
    page.goto(page.url.partition("#")[0] + "#page=search&text=returns")
    expect(page.locator(".entry")).to_have_count(30)
    page.click("text=Find more")
    expect(page.locator(".entry")).to_have_count(60)
    page.click(".entry >> nth=50")
    expect(page.locator(".word.selected")).to_be_visible()
    page.go_back()
    expect(page.locator(".entry").nth(50)).to_be_in_viewport()


def test_the_corpus_page(open_page, bpe):
    corpus = prepare(write_jsonl("in.jsonl", ["0" * 4, "", "0" * 40, "0" * 40]), bpe)
    page = open_page(corpus, "page=summary&seq_len=100")
    for text in (
        "Documents3of 4 records read",
        "Tokens84",
        "Padding10.0%",
        "in.jsonl, line 2empty",
        "mean 28 ± 17",
    ):
        expect(page.locator("main")).to_contain_text(text)
    bars = [title for title in page.locator(".bar title").all_text_contents() if title[0] != "0"]
    assert bars == ["1 of 3 to 4 tokens", "2 of 39 to 40 tokens"]


def test_a_row_out_of_range_and_a_damaged_chunk(open_page, bpe):
    prepare(write_jsonl("in.jsonl", sentences(50)), bpe)
    for place, message in (
        ("row=99", "There is no row 99. Choose from 0 to"),
        ("seq_len=x", "cannot be x"),
    ):
        expect(open_page("corpus", place).locator("[role=alert]")).to_contain_text(message)
    flip_a_byte(chunks_in()[0])
    expect(open_page("corpus").locator("[role=alert]")).to_contain_text("is altered near byte 0")


@pytest.mark.parametrize("model", ["bert", "longformer"])
def test_a_click_on_the_curve_leads_to_that_steps_batch(
    open_page, bpe, corpus_path, monkeypatch, model
):
    other = prepare(write_jsonl("other.jsonl", sentences(200)), bpe, "other")
    batches, step = {}, Trainer.step
    monkeypatch.setattr(
        Trainer,
        "step",
        lambda s, batch, n, *rest: batches.update({n: batch}) or step(s, batch, n, *rest),
    )
    train({corpus_path: 1, other: 1}, model, steps=6)
    lines = metrics()
    Path("run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines[:3]))
    page = open_page("run")
    expect(page.locator(".tile strong").first).to_have_text("3")
    with open("run/metrics.jsonl", "a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines[3:])
    expect(page.locator(".tile strong").first).to_have_text("6")
    point = "l => { const p = l.points[4].matrixTransform(l.getScreenCTM()); return [p.x, p.y]; }"
    page.mouse.click(*page.locator(".curve").first.evaluate(point))
    expect(page.locator("#step")).to_have_value("5")
    # Its share of the rows goes by their padding, and so by this Python's documentation.
    its_ids = {*np.concatenate(list(other)).tolist(), *other._documents.tokenizer.special}
    texts = batches[5]["input_ids"].where(batches[5]["labels"] < 0, batches[5]["labels"])
    its_rows = sum(set(ids) <= its_ids for ids in texts.tolist())
    assert 0 < its_rows < 4
    expect(page.locator(".entry:has-text('other.jsonl')")).to_have_count(its_rows)
    page.click(".entry >> nth=0")
    for number in range(4):
        assert_shows(
            cells(page, number), {name: rows[number].numpy() for name, rows in batches[5].items()}
        )
        if number == 0 and model == "longformer":
            assert max(seen_from(page, 0)) <= 32
        page.keyboard.press("j")
    page.click("#tabs >> text=Corpus")
    expect(page.locator("main")).to_contain_text("Held out")
    page.select_option("#file", label="other")
    expect(page.locator(".tile strong").first).to_have_text("200")


def test_an_evaluators_number_gets_a_tile_and_a_chart(open_page, corpus_path, monkeypatch):
    monkeypatch.setitem(EVALUATORS, "accuracy", Accuracy)
    result = train(corpus_path, steps=6, eval_every=3)
    page = open_page("run")
    tile = page.locator(".tile:has-text('Validation accuracy') strong")
    expect(tile).to_have_text(f"{result['val_accuracy']:.3f}")
    expect(page.locator("svg[aria-label='Validation accuracy'] .dot")).to_have_count(3)


@pytest.fixture
def modelzoos(shared):
    """Give a function that writes a shared case's real output, as ModelZoo leaves it."""

    def write(name):
        shutil.copytree(shared.parent / "compat/cerebras-cases" / name, ".", dirs_exist_ok=True)
        config, arrays = (
            yaml.safe_load(Path("config.yaml").read_text()),
            json.loads(Path("expected.json").read_text()),
        )
        tokenizer = config["processing"]["huggingface_tokenizer"]
        hub_tokenizer(tokenizer)
        eos, pad = (
            (50256, 50256) if "gpt2" in tokenizer else (None, 0) if "bert" in tokenizer else (2, 2)
        )
        config["processing"] |= {"eos_id": eos, "pad_id": pad}
        Path("output").mkdir()
        Path("output/data_params.json").write_text(json.dumps(config))
        with h5py.File("output/output_chunk_0_1.h5", "w") as file:
            for key, values in arrays.items():
                file[key] = np.array(values, h5py.string_dtype() if key == "img_path" else np.int32)
        return {key: np.array(values) for key, values in arrays.items()}

    return write


@pytest.mark.parametrize("name", ["pretrain_packed", "finetune_vsl", "dpo", "multimodal_finetune"])
def test_modelzoos_causal_files(open_page, modelzoos, name):
    data, page = modelzoos(name)["data"][0], open_page("output")
    for side in range(1 + (name == "dpo")):
        found = cells(page, side=side)
        assert [found["id"], found["loss"], found["label_id"]] == data[3 * side :][:3].tolist()
    if name == "pretrain_packed":
        assert (found["label"][:2], found["input"][:2]) == (["·ferry", "·left"], ["The", "·ferry"])
    if name == "finetune_vsl":
        assert seen_from(page, 16) == [14, 15, 16]
        assert text_of(page, ".line .loss").endswith("day of rain.<|endoftext|>")
    if name == "multimodal_finetune":
        assert (found["off"], found["image"]) == (data[3].tolist(), data[4].tolist())
        page.hover(".word.image")
        expect(page.locator("#inspector img")).not_to_have_js_property("naturalWidth", 0)


def test_modelzoos_masked_file(open_page, modelzoos):
    arrays, found = modelzoos("pretrain_mlm"), cells(open_page("output/output_chunk_0_1.h5"))
    labels, places, weights = arrays["labels"][0]
    assert np.flatnonzero(found["loss"]).tolist() == places[weights == 1].tolist()
    assert [id for id in found["label_id"] if id >= 0] == labels[weights == 1].tolist()
    assert (found["input"][3], found["label"][3]) == ("[MASK]", "·left")


def test_our_hdf5_files_with_one_damaged(open_page, bpe):
    processing = {"read_chunk_size": 1, "write_chunk_size": 4}
    corpusmill.cerebras(
        configure(bpe, [*sentences(60), "0 a needle"], processing=processing), quiet=True
    )
    Path("output/output_chunk_0_2.h5").write_bytes(b"\x89HDF")
    page = open_page("output", "page=summary")
    for text in ("n_examples", "max_seq_length16", "Tokens in a row"):
        expect(page.locator("main")).to_contain_text(text)
    page.click("#tabs >> text=Rows")
    page.select_option("#file", label="output_chunk_0_2.h5")
    expect(page.locator("[role=alert]")).to_contain_text("output_chunk_0_2.h5 is damaged")
    page.click("[title='Previous row']")
    with h5py.File("output/output_chunk_0_1.h5") as file:
        assert cells(page, len(file["data"]) - 1)["id"] == file["data"][-1, 0].tolist()
    Path("output/output_chunk_0_2.h5").unlink()
    page = open_page("output", "page=search&text=needle")
    page.click(".entry")
    expect(page.locator(".line").last).to_contain_text("needle")


def test_a_long_row_is_drawn_as_it_is_scrolled(open_page, bpe):
    text = " ".join(sentences(100))
    page = open_page(prepare([{"text": text}], bpe), "seq_len=8192")
    assert len(text_of(page)) < len(text) / 2
    page.hover(".pane.text")
    while page.locator(".rest").is_visible():
        page.mouse.wheel(0, 5000)
    assert text_of(page).replace("·", " ").startswith(f"<s>{text}</s>padding × ")
