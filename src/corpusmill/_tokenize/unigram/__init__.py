"""The engine for Unigram tokenizers, which encodes each distinct word once."""
