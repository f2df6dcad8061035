"""`pretrain`: a tokenizer, a corpus and a model in one run folder."""
