# Adroit hands and the kitchen: the published recipes.
# Source: CORL's pen configs (Tarasov et al. 2023) for CQL and Cal-QL; the authors' kitchen config for IQL.
cql:
  conservative_weight: 1
  actor_learning_rate: 1e-4
calql:
  conservative_weight: 1
  max_backup: true
  gap_floor: -200
  actor_learning_rate: 1e-4
  normalize_observations: false
iql:
  inverse_temperature: 0.5
  actor_dropout: 0.1
  reward_scale: 1
  normalize_observations: false
