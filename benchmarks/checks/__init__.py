"""Checks that pass or fail: exact ids, exact resumption, and no loss of speed."""
