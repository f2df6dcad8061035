"""Records to documents as ModelZoo's read hooks and token generators shape them."""
