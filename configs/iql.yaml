# IQL's defaults, on top of defaults.yaml: the paper's values for locomotion.
reward_scale: auto
expectile: 0.7
inverse_temperature: 3
max_weight: 100
actor_dropout: 0
cosine_schedule: true
