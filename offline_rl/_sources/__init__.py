"""Datasets that others publish or that we derive: the hub, Minari folders, D4RL and mixes."""
