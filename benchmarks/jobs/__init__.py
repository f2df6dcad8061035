"""Whole jobs: pretraining to a model in use, fine-tuning, search and evaluation."""
