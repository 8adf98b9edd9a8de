"""Sweeps: grids, cluster profiles, jobs and their states. Torch is imported only inside workers."""
