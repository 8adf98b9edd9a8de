"""The trainer, with its updates, populations and checkpoints."""
