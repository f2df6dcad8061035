"""`prepare --ray`: the same chunks, made by Ray tasks in place of worker processes."""
