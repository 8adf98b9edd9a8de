"""The training loop, with its checkpoints, evaluation and logging."""
