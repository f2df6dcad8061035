"""`--ray`: making and measuring chunks on a Ray cluster. The core does not import this package."""
