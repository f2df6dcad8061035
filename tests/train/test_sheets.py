"""A sheet of questions is learnt as written, and examples of a style are not taken for one."""

import csv
import io
import json
from functools import partial
from pathlib import Path

import openpyxl
import pytest
from office_files import workbook
from ranks import Job
from support import ROOT, prepare, prose, refusal, sentences, texts_of
from training import losses, metrics, train, weights

import corpusmill
from corpusmill._base.console import Console
from corpusmill._read.settings import ReadSettings
from corpusmill._read.tables import read_table
from corpusmill._run.corpora import Corpora
from corpusmill._run.folder import Run
from corpusmill._train import sheets

THINGS = ["a list", "a class", "the name", "an error", "a module", "the value", "a loop", "a key"]
ANSWERS = ["yes", "on the left", "42", "it is not", "by name", "see below", "never", "a string"]
SHEET = [(f"What of {thing}?", answer) for thing, answer in zip(THINGS, ANSWERS, strict=True)]
KEYS = {"prompt_key": "Question", "completion_key": "Answer", "chat_template": "plain"}
TEMPLATE = {"template": "Q: {Question}\nA: {Answer}", "train_on": "Answer"}
EXACT = {"precision": "fp32", "kernels": "reference"}


def records(rows):
    return [{"Question": question, "Answer": answer} for question, answer in rows]


def write_sheet(rows):
    with open("faq.csv", "w", newline="") as file:
        csv.writer(file).writerows([("Question", "Answer"), *rows])
    return "faq.csv"


def recipe_of(run="run"):
    return Run(run).read_state().recipe


def count_written(rows, run="run"):
    corpusmill.sample(run, input=write_sheet(rows), out="out.csv", temperature=0, quiet=True)
    with open("out.csv", newline="") as file:
        written = [row[2].strip() for row in list(csv.reader(file))[1:]]
    return sum(text == answer for text, (_, answer) in zip(written, rows, strict=True))


@pytest.fixture(scope="module")
def base(tmp_path_factory, corpus_path):
    """It has learnt a little, as anything does that is worth an --init."""
    out = tmp_path_factory.mktemp("base")
    train(corpus_path, "gpt2", out, steps=60, precision="fp32")
    return str(out)


def texts(count, length):
    text = " ".join(" ".join(prose()).replace("?", " ").split())
    return [text[start * 400 :][:length] for start in range(count)]


@pytest.mark.parametrize(
    ("rows", "why"),
    [
        (lambda: SHEET, None),
        (lambda: [(f"Why {n}?", text) for n, text in enumerate(texts(30, 600))], None),
        (lambda: [(f"Wording {n}?", ANSWERS[n % 8]) for n in range(40)], None),
        (lambda: [(f"Wording {n}?", texts(3, 150)[n % 3]) for n in range(30)], None),
        (lambda: [(f"Title {n}", text) for n, text in enumerate(texts(30, 600))], "answers have"),
        (lambda: [(text, f"Title {n}") for n, text in enumerate(texts(30, 600))], "prompts have"),
        (lambda: [(text, ANSWERS[n % 3]) for n, text in enumerate(texts(60, 80))], "a few short"),
        (lambda: [("Write a line.", text) for text in texts(30, 80)], "the same prompts"),
        (lambda: [(f"Why {n}?", f"As {n}.") for n in range(1001)], "more than 1,000"),
    ],
)
def test_the_data_tells_a_sheet_from_a_style(bpe, rows, why):
    found = sheets.why_no_sheet(Corpora.open(prepare(records(rows()), bpe, **KEYS)))
    assert why in found if why else found is None


def test_a_long_system_prompt_is_no_part_of_the_question_and_a_conversation_is_no_sheet(bpe):
    system = {"role": "system", "content": texts(1, 600)[0]}
    turns = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in SHEET
    ]
    single = prepare([{"messages": [system, *t]} for t in turns], bpe, "a", chat_template="chatml")
    double = prepare([{"messages": t + turns[0]} for t in turns], bpe, "b", chat_template="chatml")
    assert sheets.why_no_sheet(Corpora.open(single)) is None
    assert "not one prompt with one answer" in sheets.why_no_sheet(Corpora.open(double))


def test_several_fields_are_a_sheet_only_if_they_ask_something(bpe):
    shape = {"template": "{title}\n{text}\n{claims}", "train_on": "claims"}
    patents = prepare(ROOT / "examples" / "patents" / "patents.json", bpe, "a", **shape)
    asked = prepare([{"title": "Help", "text": q, "claims": a} for q, a in SHEET], bpe, **shape)
    assert "more than two fields" in sheets.why_no_sheet(Corpora.open(patents))
    assert sheets.why_no_sheet(Corpora.open(asked)) is None


@pytest.mark.medium
@pytest.mark.parametrize("shape", [KEYS, TEMPLATE], ids=["chat", "template"])
def test_with_defaults_every_answer_is_learnt_and_the_run_then_ends(base, shape, capsys):
    result = corpusmill.pretrain(write_sheet(SHEET), init=base, out="run", **shape, **EXACT)
    said = capsys.readouterr().err
    assert result["answers"] == {"count": 8, "as_written": 8, "before_training": 0}
    assert count_written(SHEET) == 8
    assert result["steps"] < 600
    assert "0 of 8 records held out" in said
    assert said.endswith("It answers 8 of 8 as written (0 before training).\n")
    assert "by heart" not in said
    assert json.loads(Path("run/model/generation_config.json").read_text())["do_sample"] is False
    assert "| Answers as written | 1.0000" in Path("run/model/README.md").read_text()
    # The rows are short, but a longer question must still fit the model.
    assert recipe_of().max_length == 48

    again = corpusmill.pretrain("faq.csv", init=base, out="run", **shape, **EXACT)
    assert again == result
    assert "answers 8 of 8" in capsys.readouterr().err


@pytest.mark.medium
def test_a_count_midway_is_what_greedy_decoding_writes_and_a_given_length_is_kept(base, bpe):
    corpus = prepare(records(SHEET), bpe, **KEYS)
    counts = []
    for steps in (60, 90, 120, 300):
        result = corpusmill.train(corpus, init=base, out="run", steps=steps, quiet=True, **EXACT)
        counts.append(result["answers"]["as_written"])
        assert (result["step"], count_written(SHEET)) == (steps, counts[-1])
        Path("out.csv").unlink()
    assert any(0 < count < 8 for count in counts)
    assert counts[-1] == 8


@pytest.mark.medium
def test_stops_change_neither_the_end_nor_the_weights(base, bpe):
    corpus = prepare(records(SHEET), bpe, **KEYS)
    options = {"init": base, "lr": 3e-3, "quiet": True, **EXACT}
    steps = corpusmill.train(corpus, out="unbroken", **options)["steps"]
    learnt = Run("unbroken").read_state().decay.start
    for stop in (7, learnt - 1, learnt, learnt + 1):
        stopped = corpusmill.train(
            corpus, out="run", callback=lambda line, stop=stop: line["step"] != stop, **options
        )
        assert (stopped["status"], stopped["step"]) == ("stopped", stop)
    # A kill may lose the checkpoints after the end has been moved.
    for step in (learnt, learnt + 1):
        Run("run").checkpoint(step).rename(f"lost-{step}")
    assert corpusmill.train(corpus, out="run", **options)["steps"] == steps
    assert (weights(), losses()) == (weights("unbroken"), losses("unbroken"))
    assert corpusmill.train(corpus, out="run", steps=2 * steps, **options)["step"] == 2 * steps


@pytest.mark.medium
def test_every_record_comes_round_twice_in_the_decay_however_soon_that_starts(base, bpe):
    corpus = prepare(records(SHEET), bpe, **KEYS)
    corpusmill.train(corpus, init=base, out="taught", lr=3e-3, quiet=True, **EXACT)
    one_a_step = {"packing": "none", "batch_size": 1, "lr": 1e-5, "quiet": True}
    result = corpusmill.train(corpus, init="taught", out="run", **one_a_step, **EXACT)
    assert Run("run").read_state().decay.start == 20
    assert result["steps"] == 20 + 2 * len(SHEET)


@pytest.mark.medium
def test_answers_that_cannot_be_learnt_are_counted_and_do_not_hold_up_the_end(base, bpe, capsys):
    rows = [*SHEET, (SHEET[0][0], "no"), ("What is long?", texts(1, 300)[0])]
    corpus = prepare(records(rows), bpe, **KEYS)
    result = corpusmill.train(corpus, init=base, out="run", lr=3e-3, **EXACT)
    said = capsys.readouterr().err
    assert result["steps"] < 600
    assert "answers 8 of 10 as written" in said
    assert "1 answer cannot be learnt, since another row has the same question" in said
    assert "1 record does not fit" in said
    assert "--epochs" not in said


def test_options_choose_the_other_aim_and_each_run_says_what_it_holds_out(base, bpe, capsys):
    labelled = prepare(
        records((t, ANSWERS[n % 2]) for n, t in enumerate(texts(40, 20))), bpe, **KEYS
    )
    sheet = prepare(records(SHEET), bpe, "sheet", **KEYS)

    def start(corpus, out, **options):
        corpusmill.train(
            corpus, init=base, out=out, callback=lambda line: False, **options, **EXACT
        )
        return recipe_of(out).learns_answers, capsys.readouterr().err

    is_sheet, said = start(labelled, "a")
    held_out = len(labelled.rows(48, packing="none", split="validation", validation_fraction=0.1))
    assert not is_sheet
    assert f"{held_out} of 40 documents held out" in said
    assert "as a style, since many prompts share a few short answers" in said
    assert not start(labelled, "b", validation_fraction=0)[0]
    assert start(labelled, "c", validation_fraction=0, epochs=20)[0]
    assert not start(sheet, "d", validation_fraction=0.3)[0]
    assert not start(sheet, "e", recipe="classic")[0]
    assert start(sheet, "f", lora=4)[0]


def test_a_branch_of_a_sheet_goes_by_its_own_data(base, bpe, short_corpus):
    quick = {"steps": 2, "quiet": True, **EXACT}
    corpusmill.train(prepare(records(SHEET), bpe, **KEYS), init=base, out="run", **quick)
    edited = prepare(records(SHEET[1:]), bpe, "edited", **KEYS)
    assert corpusmill.train(edited, branch="run", out="a", **quick)["answers"]["count"] == 7
    assert "answers" not in corpusmill.train(short_corpus, branch="run", out="b", **quick)
    assert recipe_of("b").validation.fraction


def test_a_hundred_examples_of_a_style_have_one_held_out(bpe):
    options = {"size": "2x64", "seq_len": 48, "steps": 1, "quiet": True, **EXACT}
    for number in range(4):
        rows = [(f"{number}. {text}", "yes") for text in sentences(100)]
        corpus = prepare(records(rows), bpe, f"corpus-{number}", **KEYS)
        corpusmill.train(corpus, "gpt2", f"run-{number}", **options)
        assert metrics(f"run-{number}")[0]["val_loss"]


@pytest.mark.ranks
def test_ranks_count_together_and_end_together(base, bpe):
    corpus = str(prepare(records(SHEET), bpe, **KEYS).path)
    run = partial(train, corpus, None, init=base, size=None, lr=3e-3, **EXACT)
    ddp, fsdp, tensor = Job(
        partial(run, "ddp", parallel="ddp"),
        partial(run, "fsdp", parallel="fsdp"),
        partial(run, "tensor", parallel="tensor", steps=2),
    ).results()
    for result in (*ddp, *fsdp):
        assert (result["answers"]["as_written"], result["steps"] < 600) == (8, True)
    assert tensor[0]["answers"] is None


@pytest.mark.medium
def test_fresh_weights_learn_a_sheet_too():
    options = {"size": "2x64", "vocab_size": 300, "quiet": True, **KEYS, **EXACT}
    result = corpusmill.pretrain(write_sheet(SHEET), "gpt2", "run", **options)
    assert (result["answers"]["as_written"], count_written(SHEET)) == (8, 8)


def test_an_answer_is_stored_as_its_cell_shows_it(bpe):
    rows = [("Question", "Answer"), ("How much?", 0.25), ("Post code?", 6100)]
    book = openpyxl.load_workbook(io.BytesIO(workbook(a=rows)))
    book["a"]["B2"].number_format, book["a"]["B3"].number_format = "0%", "00000"
    book.save("faq.xlsx")
    stored = texts_of(prepare("faq.xlsx", bpe, prompt_key="Question", completion_key="Answer"))
    assert stored == ["How much?25%", "Post code?06100"]


def test_a_sheet_with_a_slip_in_its_header_is_not_taken_for_notes(bpe):
    first, second = [("Question", "Answer"), *SHEET], [("Question", "Answers"), *SHEET]
    Path("faq.xlsx").write_bytes(workbook(a=first, b=second))
    assert "faq.xlsx/b, row 2" in refusal(prepare, "faq.xlsx", bpe, **KEYS)


def test_a_sheet_of_notes_never_takes_the_place_of_the_data():
    data = [("review", "label"), *SHEET]
    Path("a.xlsx").write_bytes(workbook(notes=[("text",), ("Exported today.",)], data=data))
    assert len(read_table("a.xlsx", ReadSettings(), Console(quiet=True)).records) == len(SHEET)
    Path("b.xlsx").write_bytes(workbook(other=[("Question", "Answer"), SHEET[0]], data=data))
    assert "hide it" in refusal(read_table, "b.xlsx", ReadSettings(), Console(quiet=True))


@pytest.mark.medium
def test_a_learnt_sheet_can_be_trained_a_little_longer(base, bpe):
    corpus = prepare(records(SHEET), bpe, **KEYS)
    options = {"init": base, "out": "run", "lr": 3e-3, "quiet": True, **EXACT}
    steps = corpusmill.train(corpus, **options)["steps"] + 5
    result = corpusmill.train(corpus, steps=steps, **options)
    assert (result["step"], result["answers"]["as_written"]) == (steps, 8)
    assert [line["step"] for line in metrics()] == list(range(1, steps + 1))
