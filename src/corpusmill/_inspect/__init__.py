"""Looking at a corpus: its account, what is doubtful in it, and its rows as text."""
