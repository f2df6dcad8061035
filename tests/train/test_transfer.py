"""--transfer takes what fits of a trained model, says so, and then no longer needs it."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import Job, until
from safetensors.torch import load_file
from support import cli, hub_tokenizer, prepare, prose, reference, refusal, sentences, write_jsonl
from training import losses, metrics, train, weights

import corpusmill
from corpusmill._model.building import fresh_model
from corpusmill._model.configs import config_from_dict, config_to_dict
from corpusmill._model.families import family_of
from corpusmill._model.transfer import carried_rows, carry_layers
from corpusmill._parallel.shards import edit_in_full
from corpusmill._tokenize.tokenizer import load_tokenizer
from corpusmill._train import budget
from corpusmill._vocabulary.matching import Matcher
from corpusmill._vocabulary.trimming import Trimmer

TEXT = "The class of an object returns a list, when its name is called."
UNTRAINED = {"lr": 1e-12, "steps": 1, "validation_fraction": 0}
QUICK = {"seq_len": 48, "batch_size": 4, "precision": "fp32", "kernels": "reference"}


def published(model_type, tokenizer, out="source", head=True, **changes):
    """Save a stock model as its makers would. Every weight is random, so none can pass unseen."""
    tokenizer = load_tokenizer(str(tokenizer))
    values = {"vocab_size": tokenizer.info.vocab_size, "hidden_size": 48, "num_hidden_layers": 4}
    values |= {"num_attention_heads": 3, "max_position_embeddings": 66}
    values |= {"intermediate_size": 56, "hidden_dim": 56, "pad_token_id": tokenizer.info.pad}
    values |= {"bos_token_id": 0, "eos_token_id": 2}
    model = fresh_model(transformers.AutoConfig.for_model(model_type, **values | changes), 0)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    (model if head else model.base_model).save_pretrained(out)
    tokenizer.save(Path(out))
    return out


def transfer(corpus, source="source", model=None, out="run", **options):
    options = QUICK | {"quiet": True} | options
    return corpusmill.train(corpus, model, out, transfer=source, **options)


@torch.no_grad()
def outputs(folder, text=TEXT):
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = "AutoModelForMaskedLM" if family_of(config).is_masked else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_pretrained(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(
        text, add_special_tokens=False
    ).input_ids
    return model(torch.tensor([ids]), output_hidden_states=True)


def table_of(folder):
    return transformers.AutoModel.from_pretrained(folder).get_input_embeddings().weight.detach()


def trimmed_corpus(source="source"):
    file = write_jsonl("in.jsonl", [f"{n} {TEXT}" for n in range(300)])
    corpusmill.train_tokenizer(file, "trimmed", trim=source, quiet=True)
    return prepare(file, "trimmed")


@pytest.mark.parametrize(
    ("model_type", "kind", "changes"),
    [
        ("bert", "wordpiece", {}),
        ("xlm-roberta", "unigram", {}),
        ("distilbert", "wordpiece", {}),
        ("mpnet", "wordpiece", {}),
        ("gpt2", "bpe", {}),
        ("qwen3", "bpe", {"tie_word_embeddings": False, "num_key_value_heads": 1, "head_dim": 8}),
    ],
)
def test_trimming_alone_changes_no_hidden_state_or_logit(model_type, kind, changes, request):
    published(model_type, request.getfixturevalue(kind), **changes)
    result = transfer(trimmed_corpus(), **UNTRAINED)
    assert result["transfer"] | {"layers": 4, "vocabulary": "trimmed"} == result["transfer"]
    old, new = (reference(Path(f).absolute()).get_vocab() for f in ("source", "run/model"))
    assert len(new) < 0.75 * len(old)
    ours, theirs = outputs("run/model"), outputs("source")
    assert torch.allclose(ours.hidden_states[-1], theirs.hidden_states[-1], atol=1e-5)
    kept = [old[token] for token in sorted(new, key=new.get)]
    assert torch.allclose(ours.logits, theirs.logits[..., kept], atol=1e-5)
    assert json.loads(Path("run/model/config.json").read_text())["model_type"] == model_type


@pytest.mark.parametrize(
    ("model_type", "kind"), [("bert", "wordpiece"), ("xlm-roberta", "unigram"), ("llama", "bpe")]
)
def test_any_text_of_kept_tokens_has_the_hidden_states_of_the_source(model_type, kind, request):
    published(model_type, request.getfixturevalue(kind))
    source, tokenizer = transformers.AutoModel.from_pretrained("source"), load_tokenizer("source")
    trimmer, auto = Trimmer(tokenizer), transformers.AutoTokenizer.from_pretrained

    @settings(max_examples=10)
    @given(st.sampled_from(prose()), st.text(max_size=5), st.sets(st.integers(0, 500)))
    @torch.no_grad()
    def check(text, odd, more):
        ids = auto("source")(odd + text[:40], return_tensors="pt").input_ids
        kept = trimmer.extended(trimmer.required(), [*ids[0].tolist(), *more], 600)
        (trimmed := trimmer.trimmed(kept)).save(Path("trimmed"))
        config = config_from_dict(config_to_dict(source.config) | {"vocab_size": len(kept)})
        model = transformers.AutoModel.from_config(config).eval()
        carry_layers(source, model, Matcher(trimmed, tokenizer).pieces(), edit_in_full)
        own_ids = auto("trimmed")(odd + text[:40], return_tensors="pt").input_ids
        assert torch.allclose(model(own_ids)[0], source(ids)[0], atol=1e-5)

    check()


@pytest.mark.parametrize(
    ("model_type", "model", "seq_len"),
    [
        ("roberta", None, 48),
        ("xlm-roberta", "bert", 48),
        ("bert", "roberta", 48),
        ("distilbert", "bert", 48),
        ("distilbert", "longformer", 96),
        ("xlm-roberta", "bigbird", 192),
    ],
)
def test_the_lowest_layers_go_into_any_family_that_can_have_them(
    model_type, model, seq_len, bpe, short_corpus
):
    published(model_type, bpe)
    result = transfer(short_corpus, model=model, size="2x48", seq_len=seq_len, **UNTRAINED)
    assert result["transfer"]["layers"] == 2
    ours, theirs = outputs("run/model", TEXT[:25]), outputs("source", TEXT[:25])
    assert len(ours.hidden_states) == 3
    assert torch.allclose(ours.hidden_states[2], theirs.hidden_states[2], atol=1e-5)


def test_a_distilbert_is_packed_and_brings_its_head_into_a_bert(bpe, short_corpus):
    published("distilbert", bpe)
    transfer(short_corpus, model="bert", out="bert", **UNTRAINED)
    transfer(short_corpus, **UNTRAINED)
    assert torch.allclose(outputs("bert/model").logits, outputs("source").logits, atol=1e-5)
    assert metrics()[0]["loss"] == pytest.approx(metrics("bert")[0]["loss"], abs=1e-5)
    assert "| Packing | concat |" in Path("run/model/README.md").read_text()


def test_further_layers_begin_by_passing_their_input_on(bpe, short_corpus):
    published("qwen3", bpe, num_key_value_heads=1, head_dim=8)
    assert transfer(short_corpus, size="6x48", **UNTRAINED)["transfer"]["layers"] == 4
    ours = outputs("run/model")
    assert len(ours.hidden_states) == 7
    assert torch.allclose(ours.logits, outputs("source").logits, atol=1e-5)


def test_under_another_tokenizer_rows_positions_and_the_bias_are_carried(wordpiece, bpe, capsys):
    published("roberta", bpe, tie_word_embeddings=False)
    spec = json.loads((wordpiece / "tokenizer.json").read_text())
    Path("other").mkdir()
    Path("other/tokenizer.json").write_text(json.dumps(spec))
    Path("other/tokenizer_config.json").write_text('{"pad_token": "[UNK]"}')  # Its id is 3.
    corpus = prepare(write_jsonl("in.jsonl", prose()[:100]), "other")
    result = transfer(corpus, **UNTRAINED, quiet=False)
    assert result["transfer"]["vocabulary"] == "replaced"
    assert "Taken from source: all of its 4 layers" in capsys.readouterr().err
    old, new = load_file("source/model.safetensors"), load_file("run/model/model.safetensors")
    old_ids, new_ids = reference(bpe).get_vocab(), reference(wordpiece).get_vocab()
    for name in ("roberta.embeddings.word_embeddings.weight", "lm_head.decoder.weight"):
        for token, twin in (("the", "Ġthe"), ("##s", "s"), ("[MASK]", "<mask>"), ("[CLS]", "<s>")):
            assert torch.allclose(new[name][new_ids[token]], old[name][old_ids[twin]], atol=1e-7)
    positions = "roberta.embeddings.position_embeddings.weight"
    assert torch.allclose(new[positions][4:], old[positions][2:64], atol=1e-7)
    bias = transformers.AutoModelForMaskedLM.from_pretrained("run/model").lm_head.decoder.bias
    assert bias[new_ids["the"]] > bias.median() + 2


def test_a_new_row_is_the_mean_of_its_pieces_at_their_length():
    table = torch.tensor([[3.0, 0.0], [0.0, 3.0], [8.0, 8.0]])
    rows, diagonal = carried_rows(table, [[1], [0, 1], [], [7]]), 3 / 2**0.5
    assert torch.allclose(rows[:2], torch.tensor([[0, 3], [diagonal, diagonal]]))
    assert torch.allclose(rows[2:], rows[:2].mean(0).expand(2, 2))


@pytest.mark.parametrize(
    ("model", "recipe", "becomes"),
    [("gpt2", "tuned", "gpt2"), (None, "tuned", "xlm-roberta"), ("llama", "classic", "llama")],
)
def test_another_family_or_width_takes_only_the_token_vectors(
    model, recipe, becomes, unigram, bpe, short_corpus
):
    source = transformers.AutoModelForMaskedLM.from_pretrained(published("xlm-roberta", unigram))
    old, new = reference(unigram).get_vocab(), reference(bpe).get_vocab()
    table = source.get_input_embeddings().weight.data
    table[old["▁of"]] = table[old["▁the"]]
    source.save_pretrained("source")
    result = transfer(short_corpus, model=model, size="2x64", recipe=recipe, **UNTRAINED)
    assert (result["transfer"]["layers"], "improved" in result) == (0, False)
    assert json.loads(Path("run/model/config.json").read_text())["model_type"] == becomes
    rows = table_of("run/model")
    alike = partial(torch.cosine_similarity, rows[new["Ġthe"]], dim=0)
    # Under the tuned recipe, half of each vector comes from the text.
    assert alike(rows[new["Ġof"]]) > (0.45 if recipe == "tuned" else 0.6) > alike(rows[new["Ġis"]])


def test_a_source_without_a_head_gets_one_before_its_layers_move(wordpiece, prose_file):
    published("bert", wordpiece, head=False)
    corpus = prepare(prose_file, wordpiece)
    options = {"steps": 12, "warmup_steps": 2, "checkpoint_every": 3}
    until(3, lambda: transfer(corpus, **options))
    corpusmill.export("run", "hf", "early", quiet=True)
    early, old = load_file("early/model.safetensors"), load_file("source/model.safetensors")
    name = "encoder.layer.3.output.dense.weight"
    assert torch.equal(early[f"bert.{name}"], old[name])
    assert transfer(corpus, **options)["transfer"]["has_head"] is False
    assert not torch.equal(load_file("run/model/model.safetensors")[f"bert.{name}"], old[name])
    torch.manual_seed(1)  # The new head follows from --seed alone.
    transfer(corpus, out="again", **options)
    assert weights("again") == weights()
    assert "no head, as it has none" in Path("run/model/README.md").read_text()


@pytest.mark.parametrize("model", [None, "gpt2"])
def test_resuming_is_exact_and_needs_no_source(model, bpe, short_corpus):
    published("bert", bpe)
    options = {"model": model, "steps": 8, "checkpoint_every": 3, "size": "2x64" if model else None}
    transfer(short_corpus, out="unbroken", **options)
    until(4, lambda: transfer(short_corpus, **options))
    shutil.rmtree("source")
    transfer(short_corpus, **options)
    assert (losses(), weights()) == (losses("unbroken"), weights("unbroken"))
    assert "began with --transfer" in refusal(transfer, short_corpus, "other", **options)
    branch = corpusmill.train(short_corpus, None, "branch", branch="run", steps=2, quiet=True)
    assert "may have seen any test set" in Path(branch["model"], "README.md").read_text()


def test_a_start_that_training_makes_worse_is_delivered(run_of, corpus_path, capsys):
    shutil.copytree(run_of("gpt2") / "model", "source")
    options = {"steps": 4, "lr": 3.0, "warmup_steps": 1, "checkpoint_every": 2, "quiet": False}
    assert transfer(corpus_path, **options)["improved"] is False
    assert torch.equal(table_of("run/model"), table_of("source"))
    until(2, lambda: transfer(corpus_path, out="late", **options))
    shutil.rmtree("source")
    late = transfer(corpus_path, out="late", **options)
    assert (late["status"], late["improved"]) == ("finished", False)
    assert "cannot be made again" in capsys.readouterr().err


def test_a_run_is_a_source_whose_text_may_be_in_the_validation(run_of, unigram, capsys):
    corpus = prepare(write_jsonl("in.jsonl", prose()[:100]), unigram)
    transfer(corpus, str(run_of("llama")), steps=1, quiet=False)
    assert "the validation loss is too good" in capsys.readouterr().err
    (text,) = corpusmill.eval("run", quiet=True)["models"][0]["text"]
    assert any("transferred from" in caveat for caveat in text["caveats"])


def test_a_configuration_takes_the_layers_if_they_fit(bpe, short_corpus):
    published("gpt2", bpe)
    config = json.loads(Path("source/config.json").read_text())
    Path("fits.json").write_text(json.dumps(config | {"n_positions": 50, "n_layer": 1}))
    Path("other.json").write_text(json.dumps(config | {"n_head": 2}))
    assert transfer(short_corpus, model="other.json", out="o", steps=1)["transfer"]["layers"] == 0
    assert transfer(short_corpus, model="fits.json", **UNTRAINED)["transfer"]["layers"] == 1
    ours, theirs = (transformers.AutoModel.from_pretrained(x) for x in ("run/model", "source"))
    assert torch.allclose(ours.wpe.weight, theirs.wpe.weight[:50], atol=1e-7)


def test_the_card_and_eval_tell_of_the_source(bpe, short_corpus):
    published("gpt2", bpe)
    Path("source/README.md").write_text("---\nlicense: apache-2.0\n---\nA model.")
    transfer(short_corpus, steps=1)
    card = Path("run/model/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["license"] == "apache-2.0"
    assert "| Started from | `source` |" in card
    assert str(Path.cwd()) not in card
    file = write_jsonl("test.jsonl", sentences(5))
    (text,) = corpusmill.eval("run", text=file, quiet=True)["models"][0]["text"]
    assert any("transferred from" in caveat for caveat in text["caveats"])


@pytest.mark.medium
def test_a_published_model_from_raw_text_to_a_pipeline():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    hub_tokenizer(name)
    write_jsonl("in.jsonl", prose()[:200])
    flags = ["--vocab-size", 5000, "--size", "2x384", "--steps", 2, "--seq-len", 32, "--json"]
    done = cli(
        "pretrain", "in.jsonl", "--transfer", name, "--out", "run", "--batch-size", 4, *flags
    )
    assert "is trimmed from 30,522 tokens to 5,000" in done.stderr
    assert json.loads(done.stdout)["parameters"] < 6e6
    head = yaml.safe_load(Path("run/model/README.md").read_text().split("---")[1])
    assert (head["base_model"], head["license"]) == (name, "apache-2.0")
    assert transformers.pipeline("fill-mask", "run/model")("A [MASK] of objects.")


def pretrain(texts, out="run", **options):
    options = QUICK | {"transfer": "source", "workers": 1} | options
    return corpusmill.pretrain(write_jsonl(f"{out}.jsonl", texts), None, out, **options)


@pytest.mark.medium
def test_pretrain_keeps_trims_or_replaces_the_tokenizer_and_a_dry_run_says_which(
    prose_file, capsys
):
    corpusmill.train_tokenizer(prose_file, "english", vocab_size=3000, add_token="<|turn|>")
    published("llama", "english")
    template = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}"
    Path("source/chat_template.jinja").write_text(template)
    foreign = [text.translate(str.maketrans("aeiost", "ıöüşçğ")) for text in prose()[:300]]
    cases = {
        "kept": (prose()[:60], {}),
        "trimmed": (prose()[:300], {"vocab_size": 1500}),
        "replaced": (foreign, {"vocab_size": 900}),
    }
    for outcome, (texts, options) in cases.items():
        for _ in range(2):  # The second call finds the tokenizer made.
            capsys.readouterr()
            result = pretrain(texts, outcome, dry_run=True, **options)
            assert result["transfer"]["vocabulary"] == outcome
            assert f" is {outcome}" in capsys.readouterr().err
        auto = transformers.AutoTokenizer.from_pretrained(f"{outcome}/tokenizer")
        assert len(auto) == options.get("vocab_size", 3000)
        assert (auto.chat_template, auto.tokenize("<|turn|>")) == (template, ["<|turn|>"])
    asked = pretrain(prose()[:60], "asked", dry_run=True, kind="unigram", vocab_size=400)
    assert asked["transfer"]["vocabulary"] == "replaced"


@pytest.mark.parametrize(
    ("model_type", "seconds", "size"),
    [("bert", 1e6, "4x48"), ("bert", 130, "3x48"), ("bert", 30, "2x48"), ("gpt2", 30, "4x48")],
)
def test_a_budget_keeps_the_layers_that_it_can_train(
    model_type, seconds, size, bpe, corpus_path, monkeypatch
):
    """A modelled device takes 1,000 tokens a second through three layers."""

    def time_a_step(trainer, batch, at_least):
        return batch["input_ids"].numel() * trainer.model.config.num_hidden_layers / 3000

    monkeypatch.setattr(budget, "time_a_step", time_a_step)
    published(model_type, bpe)
    assert transfer(corpus_path, budget=f"{seconds:.0f}s", dry_run=True)["size"] == size


def test_a_budget_too_short_for_new_tokens_says_what_is_better(
    unigram, corpus_path, monkeypatch, capsys
):
    monkeypatch.setattr(budget, "time_a_step", lambda trainer, batch, at_least: 10)
    published("gpt2", unigram)
    assert transfer(corpus_path, budget="10m", dry_run=True, quiet=False)["size"] == "2x48"
    assert "add --size tiny" in capsys.readouterr().err


@pytest.mark.ranks
@pytest.mark.parametrize("parallel", ["fsdp", "tensor"])
def test_sharded_weights_start_as_one_process_has_them(parallel, unigram, short_corpus):
    published("bert", unigram, num_attention_heads=4, head=False)
    # The ranks cannot import this file, so they get the public function.
    usual = partial(corpusmill.train, short_corpus, transfer="source", steps=3, quiet=True, **QUICK)
    calls = [partial(usual, size="6x48"), partial(usual, "gpt2", size="2x64")]
    Job(*(partial(c, out=f"ranks{n}", parallel=parallel) for n, c in enumerate(calls))).results()
    for number, call in enumerate(calls):
        call(out=f"alone{number}")
        ours, alone = ([x["loss"] for x in metrics(f"{r}{number}")] for r in ("ranks", "alone"))
        assert ours == pytest.approx(alone, abs=1e-4)


def test_a_source_that_cannot_serve_is_refused_before_any_work(bpe):
    published("bert", bpe, "bare")
    Path("bare/tokenizer.json").unlink()
    published("bert", bpe, "empty")
    Path("empty/model.safetensors").unlink()
    transformers.ViTConfig().save_pretrained("images")
    Path("custom").mkdir()
    code = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    Path("custom/config.json").write_text(json.dumps(code))
    for name, cause in {
        "bare": "has no tokenizer",
        "empty": "has no weights",
        "images": "neither a causal nor a masked",
        "custom": "needs code of its own",
    }.items():
        assert f"--transfer {name} " in (said := refusal(pretrain, prose()[:9], transfer=name))
        assert cause in said
        assert not Path("run/tokenizer").exists()
    assert "Give one" in refusal(pretrain, prose()[:9], transfer="bare", init="bare")


def test_other_starts_point_to_it(wordpiece, short_corpus, capsys):
    published("bert", wordpiece)
    assert "--transfer" in refusal(corpusmill.train, short_corpus, None, "run", init="source")
    for steps, times in ((2, 1), (3, 0)):
        train(short_corpus, steps=steps, quiet=False)
        assert capsys.readouterr().err.count("--transfer") == times
