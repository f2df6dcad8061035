"""Looking after the corpora on this machine: list, verify and prune."""
