"""Rows to a trained model."""
