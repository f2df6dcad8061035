"""The speed of training, and what a model learns."""
