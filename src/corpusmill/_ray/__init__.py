"""`--ray`: a `Pool` that makes chunks on a Ray cluster. The core does not import this package."""
