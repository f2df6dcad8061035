"""A stand-in GPU, on which every command takes its CUDA path with torch's CPU build.

Its tensors are on `cuda` and have real numbers, under the real autocast and `GradScaler`. It
refuses to mix devices, notes each wait for the device, and counts memory. It shows nothing of
CUDA's own kernels, of Triton or of speed.

`device.cpp` and `cuda` are the device, `attention` has its attention operators, and `watching`
holds each training step to its waits and its memory. Tests take the fixture `gpu`, which is a T4
and then an H100, or `t4`. `gpu.limit_memory(bytes)` makes it run out. It needs a C++ compiler,
which runs once, into build/. A test fails if:

- an operation mixes devices, draws from the CPU's generator, or multiplies in bf16 on a T4.
- an attention operator gets a type, stride or length that the real one refuses.
- a training step waits for the device more than once. Without an attention kernel, the waits of
  `transformers` itself are let pass.
- a training step takes more memory than was estimated.
"""

from stand_in_gpu.cuda import H100, T4, Card, plugged_in
from stand_in_gpu.watching import watched

__all__ = ["H100", "T4", "Card", "plugged_in", "watched"]
