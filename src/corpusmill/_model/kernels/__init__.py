"""Fast ways to compute what a stock model computes. None is used before it has been checked."""
