"""Turning records into documents. Start with `shaper`, which chooses among the other modules."""
