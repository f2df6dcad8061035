"""Inspecting a corpus: its figures, the warnings that they call for, and its rows as text."""
