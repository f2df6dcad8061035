"""The models: their families, configurations, weights and loss. Nothing here knows about runs."""
