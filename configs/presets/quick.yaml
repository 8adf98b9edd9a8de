# A few minutes on a laptop's CPU.
steps: 6000
log_every: 250
eval_every: 1000
cql:
  actor_layers: 2
  critic_layers: 2
  actor_learning_rate: 3e-4
  conservative_weight: 5
