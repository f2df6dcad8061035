"""A run on disk: its recipe, checkpoints, metrics and model. Nothing here trains.

Start with `recipe`, and then `folder`. Its `RunState` is the only owner of the run's length:
--steps, --finish and --budget each set its scheduler, which never lets the learning rate jump.
`pretrained` opens any trained model, and `status`, `inventory` and `slimming` need no torch.
"""
