# One small network leaves a GPU mostly idle, so four runs share it.
gpus: 1
cpus: 4
memory: 32G
runs_per_job: 4
