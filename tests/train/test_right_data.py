"""With no options, a model is trained on what was meant, and measured on what it has not seen."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from ranks import Job, configuration, exact
from safetensors.torch import load_file
from support import prepare, prose, reference, refusal, sentences, write_jsonl
from training import metrics, train

import corpusmill
from corpusmill._run.folder import Run

EXPERTS = {"num_key_value_heads": 6, "num_local_experts": 4, "router_aux_loss_coef": 0.5}
EXPERTS |= {"intermediate_size": 48}


def recipe_of(run="run"):
    return Run(run).read_state().recipe


def test_a_tokenizer_that_cannot_write_the_text_stops_the_command(wordpiece, prose_file):
    train(prepare(prose_file, wordpiece, "english"), "bert", "base", steps=1)
    thai = write_jsonl("thai.jsonl", [f"วันนี้ อากาศ ดี มาก the {n}" for n in range(40)])
    for call in (
        partial(train, prepare(thai, wordpiece), "bert", steps=1),
        partial(corpusmill.pretrain, thai, out="further", init="base", steps=1, quiet=True),
    ):
        assert "67% of it is the unknown token" in refusal(call)
    assert not list(Path().glob("[rf]*/metrics.jsonl"))


def test_an_init_without_a_tokenizer_needs_as_many_tokens(run_of, odd, prose_file):
    shutil.copytree(run_of("gpt2") / "model", "bare", ignore=shutil.ignore_patterns("token*"))
    corpusmill.train_tokenizer(prose_file, "smaller", vocab_size=500, quiet=True)
    call = partial(train, model=None, init="bare", size=None, steps=1)
    assert "its 600 tokens cannot be the corpus's 500" in refusal(
        call, prepare(prose_file, "smaller")
    )
    assert call(odd)["status"] == "finished"


def test_chats_in_two_templates_are_not_mixed(bpe):
    def chats(texts, template):
        records = [{"prompt": text, "completion": "Yes."} for text in texts]
        Path(f"{template}.jinja").write_text(
            "{% for m in messages %}" + template + "{{ m.content }}{{ eos_token }}{% endfor %}"
        )
        return prepare(records, bpe, template, chat_template=f"{template}.jinja")

    mixture = [chats(sentences(9, seed), name) for seed, name in enumerate(("one", "two"))]
    assert "the same --chat-template" in refusal(train, mixture, steps=1)


def test_experts_get_the_gradient_of_transformers_own_loss(little):
    model = configuration("mixtral", **EXPERTS)
    run = partial(exact, little, model, recipe="classic", steps=1, micro_batch_size=5, lr=1e-9)
    result = run("run", validation_fraction=0)
    rows = corpusmill.open(little).rows(32, packing="none").shuffled(5)
    names = ("input_ids", "attention_mask", "labels")
    batch = {name: torch.stack([torch.tensor(row[name]) for row in rows]) for name in names}
    stock = transformers.AutoModelForCausalLM.from_pretrained("run/model")

    def gradient_norm(output):
        return torch.nn.utils.get_total_norm(torch.autograd.grad(output.loss, stock.parameters()))

    plain, balanced = stock(**batch), stock(**batch, output_router_logits=True)
    assert result["loss"] == pytest.approx(plain.loss.item(), abs=1e-4)
    assert result["router_loss"] == pytest.approx(balanced.aux_loss.item(), abs=1e-4)
    assert metrics()[0]["grad_norm"] == pytest.approx(gradient_norm(balanced).item(), rel=1e-4)
    assert metrics()[0]["grad_norm"] != pytest.approx(gradient_norm(plain).item(), rel=1e-3)


@pytest.mark.medium
def test_experts_are_balanced_on_several_ranks_and_under_dpo(little, bpe):
    call = partial(exact, little, configuration("mixtral", **EXPERTS), "base", parallel="ddp")
    [(first, second)] = Job(partial(call, steps=3)).results()
    assert first == second
    assert 1.9 < first["router_loss"] < 4
    pairs = [{"prompt": text[:20], "chosen": " yes", "rejected": " no"} for text in sentences(20)]
    result = corpusmill.train(prepare(pairs, bpe), out="run", init="base", quiet=True)
    assert 1.9 < result["router_loss"] < 4


def late_pairs(count):
    start = " " + prose()[0][:400]
    return [
        {"prompt": text[:20], "chosen": f"{start} Yes.", "rejected": f"{start} No."}
        for text in sentences(count, seed=1)
    ]


def test_pairs_that_are_equal_once_cut_are_left_out(run_of, bpe, capsys):
    call = partial(corpusmill.train, out="run", init=run_of("gpt2"), seq_len=48)
    said = refusal(call, prepare(late_pairs(9), bpe, "late"))
    assert "equal-once-cut. Raise --seq-len" in said

    tail = " " + prose()[1][:400]
    early = [
        {"prompt": text[:20], "chosen": f" Yes.{tail}", "rejected": f" No.{tail}"}
        for text in sentences(7)
    ]
    corpus = prepare(late_pairs(9) + early, bpe)
    rows = corpus.rows(48)
    account = rows.account
    assert (len(rows), account["left_out"]["equal-once-cut"]["items"]) == (7, 9)
    lost = account["cut"]["tokens"] + account["left_out"]["equal-once-cut"]["tokens"]
    assert account["stored"] == account["in_rows"] + lost
    call(corpus, validation_fraction=0)
    assert "9 pairs left out (the answers are equal once cut)" in capsys.readouterr().err


def test_a_margin_that_is_only_rounding_is_a_tie(run_of, bpe):
    pairs = [{"prompt": t[:30], "chosen": t[30:90], "rejected": t[60:99]} for t in prose()[:64]]
    options = {"lr": 1e-30, "precision": "fp32", "micro_batch_size": 3, "quiet": True}
    corpusmill.train(prepare(pairs, bpe), out="run", init=run_of("gpt2"), epochs=2, **options)
    assert {line["accuracy"] for line in metrics()} == {0.5}


@pytest.fixture(scope="module")
def long_answers(tmp_path_factory, bpe):
    records = [{"prompt": "a " * 80, "completion": " the" * count} for count in range(1, 70)]
    return prepare(records, bpe, tmp_path_factory.mktemp("answers"))


@given(st.integers(12, 70))
def test_a_long_answer_leaves_its_prompt_a_quarter_of_the_row(long_answers, seq_len):
    rows = long_answers.rows(seq_len, packing="none")
    assert len(rows) == len(long_answers)
    for row in rows:
        assert ((row["labels"] == -100) & (row["attention_mask"] == 1)).sum() >= (seq_len - 2) // 4


def test_rows_grow_to_hold_the_examples(bpe, little):
    records = [{"prompt": text[:600], "completion": text[:99]} for text in prose()[:30]]
    corpus = prepare(records, bpe)
    call = partial(corpusmill.train, size="tiny", steps=1, batch_size=1, quiet=True)
    call(corpus, "gpt2", "run")
    assert recipe_of().data.seq_len == 512
    assert corpus.rows(256).account["cut"]["items"] > 3
    call(little, "gpt2", "text")
    assert recipe_of("text").data.seq_len == 128


def test_rows_have_the_defaults_of_show(bpe, wordpiece):
    examples = [{"prompt": text, "completion": " yes"} for text in sentences(30)]
    assert "causal, best-fit" in repr(prepare(examples, bpe, "examples").rows(64))
    assert "mlm, concat" in repr(prepare(write_jsonl("a.jsonl", prose()[:9]), wordpiece).rows(64))


def test_much_padding_is_told_before_training(bpe, capsys):
    train(prepare(write_jsonl("a.jsonl", sentences(30)), bpe), "bigbird", steps=1)
    assert "of all positions are padding. Lower --seq-len" in capsys.readouterr().err


def test_the_seed_does_not_choose_the_validation_rows(run_of, corpus_path, little):
    def first_scores(seed):
        options = {"init": run_of("bert"), "steps": 1, "batch_size": 1, "precision": "fp32"}
        train([corpus_path, little], None, f"run-{seed}", size=None, seed=seed, **options)
        return {name: x for name, x in metrics(f"run-{seed}")[0].items() if "initial" in name}

    assert len(first_scores(1)) > 2
    assert first_scores(1) == first_scores(2)


def documents_in(corpus, run, split):
    rows = corpus.rows(
        512, packing="none", split=split, validation_fraction=recipe_of(run).validation.fraction
    )
    return {row["input_ids"].tobytes() for row in rows}


@pytest.mark.parametrize(
    "case", ["run", "model", "checkpoint", "grandparent", "corpus gone", "given", "branch"]
)
def test_no_document_that_the_start_has_learnt_is_held_out(bpe, case):
    texts = sentences(400)
    old, new = (
        prepare(write_jsonl(f"{name}.jsonl", part), bpe, name)
        for name, part in (("old", texts[:300]), ("new", texts[200:]))
    )
    call = partial(train, size=None, seq_len=32, steps=1, validation_fraction=None)
    call(old, configuration("gpt2"), "base", validation_fraction=0.04)
    learnt = documents_in(old, "base", "train")
    starts = {"model": "base/model", "checkpoint": "base/checkpoints/step-00000001"}
    options = {"init": starts.get(case, "base")}
    if case == "grandparent":
        call(prepare(write_jsonl("a.jsonl", sentences(40, 5)), bpe), None, "middle", **options)
        options = {"init": "middle"}
    elif case == "corpus gone":
        shutil.rmtree("old")
    elif case == "given":
        options["validation_fraction"] = 0.3
    elif case == "branch":
        options = {"branch": "base", "validation_fraction": 0.3}
    call(new, None, "run", **options)
    held_out = documents_in(new, "run", "validation")
    assert held_out
    assert not held_out & learnt
    assert call(new, None, "run", **options)["status"] == "finished"


def test_new_text_keeps_its_whole_validation_share(run_of, bpe):
    corpus = prepare(write_jsonl("a.jsonl", sentences(200)), bpe)
    assert train(corpus, None, init=run_of("gpt2"), size=None, steps=3)["improved"]
    assert recipe_of().validation.fraction == 0.1


@pytest.mark.parametrize("options", [{}, {"lora": 2}], ids=["whole", "lora"])
def test_a_model_that_is_worse_than_its_init_is_not_delivered(corpus_path, bpe, capsys, options):
    """It is trained on digits, and measured on prose."""

    def those_in(split, texts):
        rows = prepare(write_jsonl("all.jsonl", texts), bpe, split).rows(
            96, packing="none", split=split, validation_fraction=0.3
        )
        return [reference(bpe).decode(row["input_ids"].tolist()) for row in rows]

    digits = those_in("train", [str(7**n) for n in range(20, 50)])
    texts = digits + those_in("validation", [text[5:80] for text in prose()[:20]])
    corpus, base = prepare(write_jsonl("a.jsonl", texts), bpe), "base"
    exact(corpus_path, configuration("gpt2"), base, steps=60, micro_batch_size=5, lr=0.02)
    options = options | {"steps": 4, "seq_len": 32, "lr": 0.05, "validation_fraction": 0.3}
    call = partial(train, corpus, None, init=base, size=None, **options)
    result = call(precision="fp32")
    assert (result["improved"], result["best_step"]) == (False, 0)
    assert result["val_loss"] == metrics()[0]["initial_val_loss"] < metrics()[-1]["val_loss"]
    torch.testing.assert_close(*(load_file(f"{r}/model/model.safetensors") for r in ("run", base)))
    assert "Try --lr 0.01" in capsys.readouterr().err
    assert "Training made it worse" in Path("run/model/README.md").read_text()
    assert call() == result
    assert "worse" in capsys.readouterr().err
    assert corpusmill.sample("run", "The", tokens=1, quiet=True)["step"] == 0
    assert corpusmill.export("run", "hf", "copy", quiet=True)["step"] == 0
    assert corpusmill.eval("run", quiet=True)["models"][0]["step"] == 0
    assert "Training made it worse" in Path("copy/README.md").read_text()
    assert "## Evaluation" in Path("run/model/README.md").read_text()
