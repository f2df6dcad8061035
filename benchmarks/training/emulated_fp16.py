"""fp16 for a CPU that lacks it, where torch's own products are up to 30 times slower than fp32."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
)


def widened(tensor):
    return tensor.float() if tensor.dtype == torch.float16 else tensor


class EmulatedFp16(TorchDispatchMode):
    """Multiplies as a GPU does: factors and results are rounded to fp16, and sums are in fp32.

    Products of fp32 tensors are rounded too, since Muon's are in fp16 on a GPU.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.overloadpacket in PRODUCTS and function._overloadname == "default":
            rounded = (each.half().float() for each in args)
            return function(*rounded, **kwargs).half().to(args[0].dtype)
        if function.overloadpacket in ATTENTION and args[0].dtype == torch.float16:
            wide_args, wide_kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs))
            results = function(*wide_args, **wide_kwargs)
            # The logarithms of the softmax's sums have three dimensions, and stay in fp32.
            return tuple(each.half() if each.dim() == 4 else each for each in results)
        return function(*args, **kwargs)
