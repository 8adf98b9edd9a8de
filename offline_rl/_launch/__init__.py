"""Sweeps: `grid` or `study` gives the runs, `plan` and `prepare` their folders, and `slurm` or `local` starts them."""
