# DQN's defaults, on top of defaults.yaml: our choice for small tasks. See also the atari preset.
env: CartPole-v1
steps: 1e5
normalize_observations: false
double_backup: true
epsilon_env_steps: 10000
