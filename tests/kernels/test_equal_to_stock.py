"""Each kernel gives the loss and the gradients of `transformers`, on the same weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_models import LLAMA_LIKE, assert_equal, batch_for, distance, ours, small_model, stock
from torch.nn import functional
from training import FAMILIES

from corpusmill._model import forward, llama_like
from corpusmill._model.families import family_of
from corpusmill._model.kernels import attention, switching
from corpusmill._model.kernels.attention import BLOCKWISE, PIECEWISE
from corpusmill._model.kernels.switching import FUSED_LOSS, TARGETS_ONLY
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.strategy import Strategy


def attention_for(family):
    return BLOCKWISE if family in ("longformer", "bigbird") else PIECEWISE


@given(
    rows=st.lists(
        st.lists(st.sampled_from("SttttttttP"), min_size=1, max_size=9), min_size=1, max_size=3
    ),
    stretch=st.sampled_from([1, 7, 45]),
    is_causal=st.booleans(),
    reach=st.none() | st.integers(0, 100),
    kernel=st.sampled_from([attention.piecewise, attention.blockwise]),
)
def test_a_token_sees_its_own_piece_as_far_as_it_may(rows, stretch, is_causal, reach, kernel):
    """S starts a piece, t goes on with it and P is padding, each for `stretch` tokens."""
    length, owners, positions, mask = 9 * stretch, [], [], []
    for row in rows:
        before = None
        for kind in "".join(row).ljust(9, "P"):
            is_new = kind == "S" or before is None or (kind == "P") != (before == "P")
            owners += [len(owners) if is_new else owners[-1]] * stretch
            first = 0 if is_new else positions[-1] + 1
            positions += [0] * stretch if kind == "P" else range(first, first + stretch)
            mask += [kind != "P"] * stretch
            before = kind
    owners, positions, mask = map(torch.tensor, (owners, positions, mask))
    pieces = attention.find_pieces(positions.view(-1, length), mask.view(-1, length))
    assert torch.equal(pieces[1][:-1].long(), owners.unique())
    torch.manual_seed(0)
    inputs = [torch.randn(len(owners), 2, 4, requires_grad=True) for _ in range(3)]
    found = kernel(
        *inputs,
        attention.Pieces(*pieces, pieces[1], length),
        attention.Pattern(is_causal, reach, 0.7, 0),
    )

    gaps = torch.arange(len(owners))[:, None] - torch.arange(len(owners))
    allowed = (owners[:, None] == owners) & (gaps.abs() <= (length if reach is None else reach))
    expected = functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in inputs), allowed.tril() if is_causal else allowed, scale=0.7
    ).transpose(0, 1)
    weights = torch.randn_like(expected)
    assert_equal(*((x, torch.autograd.grad(x, inputs, weights)) for x in (found, expected)))


@pytest.mark.parametrize("family", [*FAMILIES, "xlm-roberta", "distilbert"])
def test_every_family_in_fp32_and_in_half_precision(family, monkeypatch):
    monkeypatch.setattr(forward, "_CPU_SLICE", 64)
    model = small_model(family)
    batch = batch_for(model, 3, 301)  # Neither a window nor a block divides this length.
    expected = stock(model, batch)
    kernels = attention_for(family), FUSED_LOSS
    assert_equal(ours(model, batch, *kernels), expected)
    for precision in ("bf16", "fp16"):
        found = ours(model, batch, *kernels, precision=precision)
        assert distance(found, expected) < 0.05
        assert found["loss"].item() == pytest.approx(expected["loss"].item(), rel=2e-3)
    torch.testing.assert_close(stock(model, batch), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "longformer", "bigbird"])
def test_the_last_layer_goes_on_with_the_targets_only(family):
    model, tokens = small_model(family), []
    batch = batch_for(model, 3, 301)
    expected = stock(model, batch)
    switching.layers_of(model)[-1].output.register_forward_hook(
        lambda module, inputs, output: tokens.append(output.shape[:2].numel())
    )
    assert_equal(ours(model, batch, attention_for(family), TARGETS_ONLY), expected)
    assert len(batch["targets"]) <= tokens[0] < len(batch["targets"]) + 64
    assert_equal(ours(model, batch, TARGETS_ONLY), expected)
    Strategy(Ranks()).enable_activation_checkpointing(model)
    assert_equal(ours(model, batch, attention_for(family), TARGETS_ONLY), expected)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(("length", "block_size"), [(1024, 64), (160, 8), (96, 8)])
def test_bigbirds_random_blocks_are_the_stock_ones(length, block_size, is_training):
    model = small_model("bigbird", block_size=block_size, num_random_blocks=3).train(is_training)
    batch = batch_for(model, 2, length)
    assert_equal(ours(model, batch, BLOCKWISE), stock(model, batch))


def test_longformer_may_have_another_window_in_each_layer():
    model = small_model("longformer", attention_window=[4, 80])
    batch = batch_for(model, 2, 240)
    assert_equal(ours(model, batch, BLOCKWISE), stock(model, batch))


@pytest.mark.parametrize("family", ["longformer", "bigbird"])
def test_what_a_long_row_keeps_for_the_backward_pass_is_linear_in_its_length(family):
    model = small_model(family, num_hidden_layers=1, max_position_embeddings=4100)

    def kept(length):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes) or x, lambda x: x
        ):
            ours(model, batch_for(model, 1, length), BLOCKWISE)
        return sum(sizes)

    assert kept(4000) < 4.1 * kept(1000)


@pytest.mark.parametrize("kernels", [(), (BLOCKWISE,)])
def test_longformers_padding_gives_no_nan_in_fp16(kernels):
    model = small_model("longformer")
    for layer in switching.layers_of(model):  # Now every score is far below -16.
        layer.attention.self.query.bias.data.fill_(4)
        layer.attention.self.key.bias.data.fill_(-4)
    batch = batch_for(model, 1, 400)
    assert distance(ours(model, batch, *kernels, precision="fp16"), stock(model, batch)) < 0.05


@pytest.mark.medium
@pytest.mark.parametrize("model_type", llama_like.MODEL_TYPES)
def test_models_built_like_llama_keep_documents_apart_with_the_lean_loss(model_type):
    changes = {} if model_type == "gpt_neox" else LLAMA_LIKE
    if model_type in ("gemma", "olmo", "olmo2"):  # These have no window.
        changes = {"num_key_value_heads": 1, "head_dim": 16}
    if model_type == "gemma2":
        changes = changes | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}
    model = small_model(model_type, **changes)
    assert family_of(model.config).packing == "concat"
    batch = batch_for(model, 1, 100)
    expected = stock(model, batch)
    assert_equal(ours(model, batch), expected)
    assert_equal(ours(model, batch, PIECEWISE), expected)

    switching.use_kernels(model, ())
    starts = (batch["position_ids"][0] == 0).nonzero()[:, 0].tolist()
    packed = model(**family_of(model.config).inputs(batch, model.config)).logits
    alone = model(input_ids=batch["input_ids"][:, starts[2] : starts[3]]).logits
    assert_equal(packed[:, starts[2] : starts[3]], alone)


def test_a_model_that_fails_the_check_is_not_packed(monkeypatch):
    """Bloom ignores positions, and Granite may scale its logits."""
    monkeypatch.setattr(llama_like, "MODEL_TYPES", ("bloom", "granite"))
    monkeypatch.setitem(llama_like._MINIATURE, "logits_scaling", 8.0)
    for model_type in llama_like.MODEL_TYPES:
        assert family_of(small_model(model_type, **LLAMA_LIKE).config).packing == "none"
