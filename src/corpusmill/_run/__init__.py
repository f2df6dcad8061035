"""A run on disk: its recipe, checkpoints, metrics and model. Nothing here trains."""
