# CQL's and Cal-QL's defaults, on top of defaults.yaml: the values of CORL's locomotion recipe.
actor_layers: 3
critic_layers: 3
actor_learning_rate: 3e-5
conservative_weight: auto
proposals: 10
penalty: sampled
penalty_draws: 2
penalty_temperature: 1
target_gap: null
gap_floor: null
soft_backup: false
max_backup: false
warm_start_steps: 0
