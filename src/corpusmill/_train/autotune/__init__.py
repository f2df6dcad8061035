"""Fitting a trainer to its device: the precision, the kernels and the micro-batch."""
