# TD3+BC's defaults, on top of defaults.yaml: the paper's values.
value_weight: 2.5
target_update_every: 2
