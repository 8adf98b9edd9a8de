# Adroit hands and the kitchen: the published recipes.
# Source: Kumar et al. 2020 for CQL, which Cal-QL shares; Kostrikov, Nair and Levine 2022 for IQL.
cql:
  conservative_weight: 1
  actor_learning_rate: 1e-4
calql:
  conservative_weight: 1
  actor_learning_rate: 1e-4
iql:
  inverse_temperature: 0.5
  actor_dropout: 0.1
  reward_scale: 1
