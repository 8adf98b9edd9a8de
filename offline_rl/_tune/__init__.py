"""Searching over algorithms and settings, for `offline-rl tune`."""
