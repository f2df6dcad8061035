"""A stand-in GPU, on which every command takes its CUDA path with torch's CPU build.

Its tensors are on `cuda` and have real numbers, under the real autocast and `GradScaler`. It
refuses to mix devices, notes each wait for the device, and counts memory. It shows nothing of
CUDA's own kernels, of Triton or of speed.

`device.cpp` and `cuda` are the device, `attention` has its attention operators, and `watching`
holds each training step to its waits and its memory. Tests take the fixture `gpu` or `t4`.
"""

from stand_in_gpu.cuda import H100, T4, Card, plugged_in
from stand_in_gpu.watching import watched

__all__ = ["H100", "T4", "Card", "plugged_in", "watched"]
