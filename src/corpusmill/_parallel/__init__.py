"""Training on several processes: how the ranks agree, and how they share a model and a batch."""
