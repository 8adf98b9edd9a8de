# ReBRAC's defaults, on top of defaults.yaml: the paper's values for locomotion.
batch_size: 1024
actor_layers: 3
critic_layers: 3
actor_learning_rate: 1e-3
critic_learning_rate: 1e-3
target_update_every: 2
normalize_observations: false
# The paper tunes these for each dataset. Here are Hopper medium's; docs/algorithms.md lists others.
actor_cloning_weight: 0.01
critic_cloning_weight: 0.01
