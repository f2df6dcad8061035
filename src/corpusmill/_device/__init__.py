"""The device that a model computes on, for training and for every other use."""
