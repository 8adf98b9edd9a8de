# A minute or two on a laptop's CPU, for a first look.
# Source: our own tuning on recorded Hopper data. See docs/benchmarks.md.
steps: 6000
log_every: 250
eval_every: 500
hidden_width: 128
actor_layers: 2
critic_layers: 2
actor_learning_rate: 1e-3
critic_learning_rate: 1e-3
cosine_schedule: true
cql:
  initial_entropy_weight: 3
iql:
  inverse_temperature: 0.3
calql:
  # Its penalty spares the policy's actions until Q has climbed to the logged returns, so a short run needs low ones.
  discount: 0.9
  conservative_weight: 100
  initial_entropy_weight: 10
rebrac:
  batch_size: 256
  normalize_observations: true
  actor_cloning_weight: 0.3
td3bc:
  value_weight: 1
sac:
  warmup_env_steps: 1000
dqn:
  epsilon_env_steps: 2000
