"""A corpus written out for other trainers."""
