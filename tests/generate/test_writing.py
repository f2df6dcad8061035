"""`sample` on fields and tables, and `chat`: a model is prompted as it was trained."""

import csv
import io
import json
import shlex
import shutil
from pathlib import Path

import openpyxl
import pytest
import torch
from forks import in_a_process
from sacrebleu.metrics import CHRF
from support import cli, prepare, refusal, refused_command, wait_for, write_jsonl
from training import train

import corpusmill
from corpusmill._base.console import Console
from corpusmill._generate.loaded import LoadedModel
from corpusmill._generate.settings import WritingSettings

CLAIMS = {"red": "a class", "blue": "=SUM(A1)", "green": "the name\nof it", "grey": "a çok güzel"}
RECORDS = [{"title": k, "text": f"all of {k}", "claims": v} for k, v in CLAIMS.items()]
TEMPLATE = "{title}<|sep|>{text}\\nClaims:\\n{claims}"
GREEDY = {"temperature": 0, "quiet": True}


def learn(folder, records, tokenizer, **shape):
    corpus = corpusmill.prepare(
        records * 8, tokenizer, folder / "c", workers=1, quiet=True, **shape
    )
    train(corpus, "gpt2", folder / "run", steps=150, validation_fraction=0, precision="fp32")
    return folder / "run"


@pytest.fixture(scope="module")
def patents(tmp_path_factory, bpe):
    shape = {"template": TEMPLATE, "train_on": "claims", "add_token": "<|sep|>"}
    return learn(tmp_path_factory.mktemp("patents"), RECORDS, bpe, **shape)


@pytest.fixture(scope="module")
def chats(tmp_path_factory, bpe):
    records = [{"prompt": question, "completion": answer} for question, answer in CLAIMS.items()]
    return learn(tmp_path_factory.mktemp("chats"), records, bpe, chat_template="chatml")


def loaded(run, **settings):
    return LoadedModel(str(run), WritingSettings(**settings), Console(quiet=True))


@pytest.mark.medium
def test_the_run_and_its_folder_write_the_trained_field_and_stop(patents):
    for model in (patents, shutil.copytree(patents / "model", "copy")):
        for record in RECORDS:
            given = [f"Title={record['title']}", f"text={record['text']}"]
            result = corpusmill.sample(model, field=given, **GREEDY)
            assert (result["field"], result["text"]) == ("claims", record["claims"])
    begun = RECORDS[2] | {"claims": "the name"}
    assert corpusmill.sample(patents, field=begun, **GREEDY)["text"] == CLAIMS["green"]
    assert "there is no text" in refusal(corpusmill.sample, patents, field="title=red")
    assert "Did you mean title" in refusal(corpusmill.sample, patents, field="titel=red")


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("between", [" A: ", "\\n\\n", "<|sep|>", "<|sep|> ", ":"])
@pytest.mark.parametrize("answer", ["the answer", "ğ has a lone space"])
def test_a_prompt_has_the_ids_that_came_before_the_targets(request, kind, between, answer):
    record = {"q": "Is </s> or <|sep|> text?", "a": answer}
    shape = {"template": f"Q: {{q}}{between}{{a}}", "train_on": "a", "add_token": "<|sep|>"}
    corpus = prepare([record], request.getfixturevalue(kind), **shape)
    train(corpus, steps=1, validation_fraction=0, recipe="classic")  # It is not taken for a sheet.
    row, model = corpus.rows(48)[0], loaded("run", tokens=4)
    before = row["input_ids"][: (row["labels"] >= 0).argmax()].tolist()
    ids = model.prompter.filling(model.template, {"q": record["q"]}, "a").ids
    assert ids == before


@pytest.mark.medium
def test_a_field_in_the_middle_ends_at_the_text_after_it(tmp_path, bpe):
    run = learn(tmp_path, RECORDS, bpe, template=TEMPLATE, add_token="<|sep|>")
    assert corpusmill.sample(run, field="title=red", **GREEDY)["text"] == "all of red"


@pytest.mark.medium
def test_a_long_field_is_cut_and_said_to_be(patents, capsys):
    values = {"title": "red", "text": "and so on " * 200 + "all of red"}
    corpusmill.sample(patents, field=values, **GREEDY)
    assert "text is cut at its start" in capsys.readouterr().err
    model = loaded(patents)
    ids = model.prompter.filling(model.template, values, "claims").ids
    short = model.prompter.filling(model.template, RECORDS[0], "claims")
    assert 20 < len(ids) <= 24
    assert ids[:3] == short.ids[:3]


def write_table(records, path="new.csv"):
    with open(path, "w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(records[0]))
        table.writeheader()
        table.writerows(records)


def read_table(path="out.csv"):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.medium
def test_a_table_gets_a_column_that_stays_text_and_no_other_file_is_replaced(patents):
    def sample(out="out.csv"):
        return corpusmill.sample(patents, input="new.csv", out=out, batch_size=3, **GREEDY)

    write_table([record | {"claims": "", "n": "-5", "note": "@x"} for record in RECORDS])
    assert sample()["records_written"] == 4
    escaped = [r | {"n": "-5", "note": "'@x"} for r in RECORDS]
    escaped[1]["claims"] = "'=SUM(A1)"
    assert read_table() == escaped

    write_table(RECORDS + RECORDS[:1])
    result = sample()
    assert (result["records_written"], result["field"]) == (2, "claims_generated")
    sample("out.jsonl")
    lines = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [line["claims_generated"] for line in lines] == [*CLAIMS.values(), "a class"]

    Path("out.csv").write_text("my own corrections")
    for out in ("out.csv", "new.csv"):
        assert "is not as `sample` wrote it" in refusal(sample, out)


@pytest.mark.medium
def test_a_killed_table_ends_as_an_unbroken_one(run_of):
    write_table([{"prompt": f"The class {n}"} for n in range(60)])
    options = {"input": "new.csv", "batch_size": 2, "tokens": 30, "quiet": True}
    corpusmill.sample(run_of("llama"), out="unbroken.csv", **options)
    process = in_a_process(corpusmill.sample, run_of("llama"), out="out.csv", **options)
    journal = Path(".out.csv.corpusmill")
    assert wait_for(lambda: journal.exists() and journal.stat().st_size, process.is_alive)
    process.kill()
    process.join()
    with journal.open("a") as file:
        file.write('{"key": "to')
    assert 0 < corpusmill.sample(run_of("llama"), out="out.csv", **options)["records_written"] < 60
    assert read_table() == read_table("unbroken.csv")
    assert len({row["completion"] for row in read_table()}) > 30  # Each batch has its own draws.


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_batch_writes_what_each_prompt_gives_alone(run_of, family):
    prompts = ["A", "The class of the name of the value", "x " * 60]
    options = {"tokens": 5, "repetition_penalty": 1.5} | GREEDY
    write_table([{"text": prompt} for prompt in prompts])
    assert corpusmill.sample(run_of(family), input="new.csv", out="out.csv", **options)["cut"] == 1
    alone = [corpusmill.sample(run_of(family), p, **options)["text"][len(p) :] for p in prompts]
    assert [row["completion"].lstrip("'") for row in read_table()] == list(map(str.strip, alone))


def test_top_p_and_the_penalty(run_of):
    def ids(**settings):
        model = loaded(run_of("gpt2"), tokens=20, **settings)
        model.seed()
        return model.writer.write([model.prompt_for("The")])[0].ids

    greedy = ids(temperature=0)
    assert ids(top_p=1e-6) == greedy != ids(top_p=0.99)
    assert len(set(greedy)) < len(set(ids(temperature=0, repetition_penalty=100.0)))


@pytest.mark.medium
def test_sample_takes_a_piped_prompt(chats):
    assert cli("sample", chats, "--temperature", 0, input="grey\r\n").stdout == "a çok güzel\n"


@pytest.mark.medium
def test_chat_keeps_its_history_and_takes_piped_lines(chats, capsys):
    done = cli("chat", chats, "--temperature", 0, input="red\r\n\n/reset\ngrey\n")
    assert done.stdout == "a class\na çok güzel\n"
    messages = corpusmill.chat(chats, ["red", "blue", "grey"], system="Hi", tokens=4, quiet=True)
    assert [m["role"] for m in messages["messages"]] == ["system", *["user", "assistant"] * 3]
    assert capsys.readouterr().err.count("so its start is cut") == 1

    model = loaded(chats)
    marker = model.source.tokenizer.info.special[-1]
    assert model.prompt_for("<|im_end|>").ids.count(marker) == 1


@pytest.mark.medium
def test_chat_prints_as_it_goes_and_never_half_a_character(chats, monkeypatch):
    class Screen(io.StringIO):
        def flush(self):
            seen.append(self.getvalue())

    seen = []
    monkeypatch.setattr("sys.stdout", Screen())
    corpusmill.chat(chats, "grey", temperature=0)
    assert len(set(seen)) > 4
    assert all("a çok güzel\n".startswith(text) for text in seen)


def test_chat_continues_text_without_a_template_and_refuses_a_masked_model(run_of):
    answer = corpusmill.chat(run_of("gpt2"), "The class", tokens=5, **GREEDY)["messages"][1]
    expected = corpusmill.sample(run_of("gpt2"), "The class", tokens=5, **GREEDY)["text"]
    assert answer["content"] == expected.strip()
    assert "writes no text" in refusal(corpusmill.chat, run_of("bert"), "A")


@pytest.mark.medium
@pytest.mark.parametrize("has_template", [False, True])
def test_a_sheet_of_questions_gets_one_error_with_the_whole_command(run_of, chats, has_template):
    book = openpyxl.Workbook()
    book.active.append(["Question", "Answer"])
    for n in range(12):
        book.active.append([f"What is class {n} for?", f"It is for the name {n}."])
    book.save("my faq.xlsx")
    init = chats if has_template else run_of("gpt2")
    said = refused_command("pretrain", "my faq.xlsx", "--init", init, "--out", "bot", "--steps", 1)
    program, *words = shlex.split(said.strip().splitlines()[-1])
    assert program == "corpusmill"
    assert words[-1] == ("--chat" if has_template else "plain")
    cli(*words)
    assert loaded("bot").chat


def scored(models, file, **options):
    result = corpusmill.eval(models, test=file, quiet=True, **options)
    return [model["test"][0] for model in result["models"]]


@pytest.mark.medium
def test_eval_and_sample_score_the_trained_field_alike(patents):
    wrong = RECORDS[0] | {"text": "all of red.", "claims": "something else"}
    write_table([*RECORDS, wrong, RECORDS[1] | {"claims": ""}])
    sampled = corpusmill.sample(patents, input="new.csv", out="out.csv", **GREEDY)
    (found,) = scored(patents, "new.csv")
    texts = [row["claims_generated"].lstrip("'") for row in read_table()[:5]]
    expected = CHRF().corpus_score(texts, [[*CLAIMS.values(), wrong["claims"]]]).score
    assert found["chrf"] == sampled["chrf"] == pytest.approx(expected)
    assert (found["exact_match"], found["count"]) == (sampled["exact_match"], 5) == (0.8, 5)
    assert found["baseline_name"] == "the nearest training record"
    assert found["baseline_exact_match"] == 0.8
    assert [(row["place"], row["truth"]) for row in found["worst"]] == [("line 7", wrong["claims"])]
    assert any("4 of the 5 records were also trained on" in x for x in found["caveats"])
    assert [row["chrf"] for row in read_table()[3::2]] == ["100.0", ""]


@pytest.mark.medium
def test_a_chat_model_is_scored_in_any_layout_and_beside_a_model_with_no_template(chats, run_of):
    write_table([{"Question": question, "Answer": answer} for question, answer in CLAIMS.items()])
    turns = [
        {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
        for q, a in CLAIMS.items()
    ]
    for file in ("new.csv", write_jsonl("turns.jsonl", turns)):
        ours, other = scored([chats, run_of("gpt2")], file)
        assert (ours["exact_match"], other["exact_match"], ours["baseline"]) == (1, 0, 100)
    write_table([{"a": "red", "b": "a class"}])
    assert "--completion-key" in refusal(scored, chats, "new.csv")
    assert scored(chats, "new.csv", prompt_key="a", completion_key="b")[0]["exact_match"] == 1


@pytest.mark.medium
def test_the_model_that_a_run_began_as_is_an_alternative(chats, capsys):
    """At this learning rate the run forgets all that its start knew."""
    start = shutil.copytree(chats / "model", "start")
    others = [{"q": f"name {n}", "a": f"value {n}"} for n in range(4)]
    shape = {"prompt_key": "q", "completion_key": "a", "chat": True, "validation_fraction": 0}
    options = {"init": start, "out": "run", "steps": 5, "lr": 0.1, "precision": "fp32"}
    corpusmill.pretrain(write_jsonl("others.jsonl", others), quiet=True, **shape, **options)
    write_table([{"q": question, "a": answer} for question, answer in CLAIMS.items()] * 2)
    found = corpusmill.eval("run", test="new.csv")["models"][0]["test"][0]
    assert (found["baseline_name"], found["baseline"]) == ("start, before this training", 100)
    shown = capsys.readouterr().out
    assert "run is worse than start, before this training" in shown
    assert "corpusmill pretrain others.jsonl --init HuggingFaceTB/" in shown
    shutil.rmtree(start)
    assert [x["name"] for x in scored("run", "new.csv")[0]["alternatives"]] == [
        "the nearest training record"
    ]


@pytest.mark.medium
def test_records_without_a_truth_are_answered_and_not_scored(patents, chats):
    def sample(model, records):
        result = corpusmill.sample(
            model, input=write_jsonl("new.jsonl", records), out="out.csv", **GREEDY
        )
        return result.get("count"), [row[result["field"]] for row in read_table()]

    bare = {"title": "red", "text": "all of red"}
    assert sample(patents, [RECORDS[0], bare]) == (1, ["a class"] * 2)
    both = [{"prompt": "red", "completion": "a class"}, {"prompt": "red"}]
    assert sample(chats, both) == (1, ["a class"] * 2)
    assert sample(chats, [{"messages": [{"role": "user", "content": "red"}]}]) == (
        None,
        ["a class"],
    )
    aside = {"prompt": "red", "original question": "Is it blue?", "model response": "No"}
    assert sample(chats, [aside]) == (None, ["a class"])
    turns = [{"role": role, "content": "red"} for role in ("user", "assistant", "user")]
    assert sample(chats, [{"messages": turns}])[0] is None


@pytest.mark.stand_in_gpu
def test_the_callers_generator_on_the_gpu_is_left_as_it_was(run_of, t4):
    run, before = run_of("llama"), torch.cuda.get_rng_state()
    corpusmill.sample(run, "The", tokens=2, seed=7, quiet=True)
    assert torch.equal(torch.cuda.get_rng_state(), before)
