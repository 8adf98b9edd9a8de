"""Reports. They read run folders and nothing else."""
