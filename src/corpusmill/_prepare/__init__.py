"""The job that drives read, shape and encode into a corpus, doing nothing twice."""
