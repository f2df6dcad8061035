"""CUDA's attention operators, with the real ones' demands and memory, but without dropout.

The demands are those of `attention.cu`, `attention_backward.cu`, `flash_api.cpp` and
`mem_eff_attention/kernel_backward.h` in torch's source. Where the real kernel would silently read
or write out of bounds, these fail.
"""

import math
from itertools import pairwise
from types import SimpleNamespace

import torch

_aten, _device = torch.ops.aten, torch.ops.stand_in_gpu
_library = torch.library.Library("aten", "IMPL")
_HALF = (torch.float16, torch.bfloat16)
_MOST_BLOCKS = 65535  # A grid has no more in its second or third dimension.


def _round_up(number, multiple):
    return number + -number % multiple


def _allocate(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def _check_tensors(*tensors):
    """The kernels load 16 bytes at a time. A T4 would fall back on slow ones that do not."""
    dtype = tensors[0].dtype
    assert dtype != torch.bfloat16 or torch.cuda.get_device_capability() >= (8, 0), "no bf16"
    for tensor in tensors:
        assert tensor.is_cuda, "the tensors must be on the device"
        assert tensor.dtype == dtype, "the tensors must have one type"
        assert tensor.stride(-1) == 1, "the channels must be contiguous"
        steps = (tensor.storage_offset(), *tensor.stride()[-3:-1])
        assert not any(step * tensor.itemsize % 16 for step in steps), "not correctly aligned"


def _check_pieces(tokens, offsets, key_offsets, longest, longest_key):
    """Return the pieces' offsets."""
    for each in (offsets, key_offsets):
        assert each.is_cuda, "the offsets must be on the device"
        assert each.dtype == torch.int32, "the offsets must be int32"
        assert each.is_contiguous(), "the offsets must be contiguous"
    found = _device.on_host(offsets).tolist()
    assert found == _device.on_host(key_offsets).tolist(), "only self-attention is imitated"
    assert (found[0], found[-1]) == (0, tokens), "tokens outside the pieces stay uninitialized"
    lengths = [stop - start for start, stop in pairwise(found)]
    assert max(lengths) <= min(longest, longest_key), "a piece is longer than the longest"
    assert max(longest, longest_key) <= tokens, "invalid max_seqlen"
    assert len(lengths) <= _MOST_BLOCKS, "too many pieces for one launch"
    return found


def _compute(tensors, bias, scale):
    """Take queries, keys and values, and return the result. With its gradient, return theirs.

    All are (row, head, token, channel), in fp32 on the host.
    """
    inputs, options = tensors[:3], {"attn_mask": bias, "scale": scale}
    result, log_sums = _aten._scaled_dot_product_flash_attention_for_cpu(*inputs, **options)
    if len(tensors) == 3:
        return [result]
    backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(tensors[3], *inputs, result, log_sums, 0.0, False, **options)


def _window(queries, keys, left, right):
    """Return the bias that lets a query see so many keys on either side, or with None all."""
    allowed = torch.ones(queries, keys, dtype=torch.bool)
    allowed = allowed.triu(-queries if left is None else -left).tril(
        keys if right is None else right
    )
    return torch.where(allowed, 0.0, -math.inf)


def _in_pieces(tensors, offsets, left, right, scale):
    """Do as `_compute` does, for tensors of (token, head, channel) on the device."""
    wide = [_device.on_host(x).float().transpose(0, 1)[None] for x in tensors]
    pieces = [
        _compute([x[:, :, a:b] for x in wide], _window(b - a, b - a, left, right), scale)
        for a, b in pairwise(offsets)
    ]
    joined = (torch.cat(parts, 2)[0].transpose(0, 1) for parts in zip(*pieces, strict=True))
    return [_device.on_device(x.to(tensors[0].dtype).contiguous()) for x in joined]


def _efficient(given, *grad):
    tensors = (given.query, given.key, given.value, *grad)
    _check_tensors(*tensors)
    assert {x.shape for x in tensors} == {(1, *given.query.shape[1:])}, "one row, with all heads"
    assert given.bias is None, "offsets and a bias cannot go together"
    lengths = given.cu_seqlens_q, given.cu_seqlens_k, given.max_seqlen_q, given.max_seqlen_k
    offsets = _check_pieces(given.query.shape[1], *lengths)
    right = {0: None, 1: 0}[given.custom_mask_type]
    return [x[None] for x in _in_pieces([x[0] for x in tensors], offsets, None, right, given.scale)]


def _efficient_attention_forward(given):
    pieces, heads = len(given.cu_seqlens_q) - 1, given.query.shape[2]
    log_sums = _allocate(pieces, heads, _round_up(given.max_seqlen_q, 32))
    # Each holds its piece's length, by which the backward pass knows that it has the right ones.
    _device.on_host(log_sums)[:] = _device.on_host(given.cu_seqlens_q).diff()[:, None, None]
    seeds = torch.zeros(2, dtype=torch.long)
    return *_efficient(given), log_sums, *seeds, given.max_seqlen_q, 0


def _efficient_attention_backward(given):
    pieces, (heads, channels) = len(given.cu_seqlens_q) - 1, given.query.shape[2:]
    lengths = _device.on_host(given.cu_seqlens_q).diff().float()
    assert torch.equal(_device.on_host(given.logsumexp)[:, 0, 0], lengths), "others' log sums"
    assert given.out.shape == given.query.shape
    assert given.out.is_contiguous(), "the kernel takes the result for contiguous"
    # Every piece gets a workspace as large as the longest needs.
    _workspace = _allocate(
        pieces, heads, *(_round_up(n, 64) for n in (given.max_seqlen_q, channels))
    )
    return *_efficient(given, given.grad_out_.contiguous()), None


def _flash(given, *grad):
    tensors = (given.query, given.key, given.value, *grad)
    _check_tensors(*tensors)
    tokens, _, channels = given.query.shape
    assert torch.cuda.get_device_capability() >= (8, 0), "FlashAttention needs sm80"
    assert given.query.dtype in _HALF, "FlashAttention needs half precision"
    assert channels in range(8, 257, 8), "a head must have a multiple of 8 channels, up to 256"
    offsets = _check_pieces(tokens, given.cum_seq_q, given.cum_seq_k, given.max_q, given.max_k)
    right = 0 if given.is_causal else given.window_size_right
    return _in_pieces(tensors, offsets, given.window_size_left, right, given.scale)


def _flash_attention_forward(given):
    tokens, heads, _ = given.query.shape
    state = _allocate(2, dtype=torch.uint64), _allocate(dtype=torch.uint64)
    return *_flash(given), _allocate(heads, tokens), *state, _allocate(0)


def _flash_attention_backward(given):
    tokens, heads, channels = given.query.shape
    pieces = len(given.cum_seq_q) - 1
    _workspace = _allocate(tokens + 128 * pieces, heads, _round_up(channels, 32))
    return tuple(_flash(given, given.grad_out.contiguous()))


def _whole_rows(given, is_causal, *grad):
    tensors = (given.query, given.key, given.value, *grad)
    _check_tensors(*tensors[:3], *([] if given.attn_bias is None else [given.attn_bias]))
    bias = _window(given.query.shape[2], given.key.shape[2], None, 0 if is_causal else None)
    if given.attn_bias is not None:
        bias = bias + _device.on_host(given.attn_bias)
    found = _compute([_device.on_host(x).float().contiguous() for x in tensors], bias, given.scale)
    laid_out = (x.to(given.query.dtype).transpose(1, 2).contiguous() for x in found)
    return [_device.on_device(x).transpose(1, 2) for x in laid_out]


def _scaled_dot_product_efficient_attention(given):
    rows, heads, tokens, _ = given.query.shape
    log_sums = _allocate(rows, heads, _round_up(tokens, 32) * given.compute_log_sumexp)
    return *_whole_rows(given, given.is_causal), log_sums, *torch.zeros(2, dtype=torch.long)


def _scaled_dot_product_efficient_attention_backward(given):
    assert not given.grad_input_mask[3], "a bias's gradient is not imitated"
    _workspace = _allocate(*given.query.shape)
    return *_whole_rows(given, given.is_causal, given.grad_out_), None


def register():
    for imitation in (
        *(_efficient_attention_forward, _efficient_attention_backward),
        *(_flash_attention_forward, _flash_attention_backward),
        *(
            _scaled_dot_product_efficient_attention,
            _scaled_dot_product_efficient_attention_backward,
        ),
    ):
        _library.impl(imitation.__name__, _by_torchs_names(imitation), "CUDA")


def _by_torchs_names(imitation):
    arguments = getattr(_aten, imitation.__name__).default._schema.arguments
    defaults = {argument.name: argument.default_value for argument in arguments}

    def kernel(*args, **kwargs):
        return imitation(
            SimpleNamespace(**defaults | dict(zip(defaults, args, strict=False)) | kwargs)
        )

    return kernel
