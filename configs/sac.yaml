# SAC's defaults, on top of defaults.yaml: the paper's values.
env: Hopper-v5
normalize_observations: false
warmup_env_steps: 10000
