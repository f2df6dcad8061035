"""A corpus laid out as fixed-length training rows."""
