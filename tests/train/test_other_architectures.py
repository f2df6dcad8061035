"""A model of another architecture gets the vocabulary and positions that `transformers` uses."""

import json
from pathlib import Path

import pytest
import transformers
from support import refusal

import corpusmill
from corpusmill._model.configs import longest_row
from corpusmill._model.families import family_of

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16}
GROUPED = SMALL | {"num_key_value_heads": 1, "head_dim": 8}


def train(corpus, config, **options):
    Path("config.json").write_text(json.dumps(config))
    options |= {"seq_len": 16, "batch_size": 2, "steps": 1, "precision": "fp32"}
    return corpusmill.train(corpus, "config.json", "run", **options)


@pytest.mark.medium
def test_experts_whose_configuration_asks_for_the_routers_logits(little, capsys):
    config = {"model_type": "mixtral", "num_local_experts": 2, "output_router_logits": True}
    assert train(little, config | GROUPED)["router_loss"] == pytest.approx(2)
    said = capsys.readouterr().err
    assert "whose 16 documents fill" in said
    assert "ends within its warm-up" in said


@pytest.mark.medium
def test_the_vocabulary_is_set_where_the_texts_values_lie(little):
    vision = SMALL | {"image_size": 16, "patch_size": 8}
    config = {"model_type": "gemma3", "text_config": GROUPED, "vision_config": vision}
    train(little, config | {"mm_tokens_per_image": 4}, quiet=True)
    saved = transformers.AutoConfig.from_pretrained("run/model").text_config
    assert (saved.vocab_size, saved.eos_token_id) == (600, 2)


@pytest.mark.parametrize(("kind", "longest"), [("electra", 512), ("camembert", 510)])
def test_a_masked_model_has_the_positions_that_it_counts(kind, longest):
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=512, **SMALL)
    assert longest_row(config) == longest


def test_a_class_that_the_user_registered():
    class Config(transformers.GPT2Config):
        model_type = "registered_in_a_test"

    class Model(transformers.GPT2LMHeadModel):
        config_class = Config

    assert "neither a causal nor a masked" in refusal(family_of, Config())
    transformers.AutoModelForCausalLM.register(Config, Model)
    assert not family_of(Config()).is_masked


@pytest.mark.parametrize(("typed", "meant"), [("BERT", "bert"), ("gpt-2", "gpt2")])
def test_a_familys_name_spelt_otherwise(little, typed, meant):
    said = refusal(corpusmill.train, little, typed, "run", size="tiny", steps=1)
    assert meant in said.partition("is none")[2]
