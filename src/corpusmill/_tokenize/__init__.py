"""Turning documents into token ids. Start with `spans` for the input and `encoder` for the work."""
