# Atari: the published sizes and rates. Algorithms with no `atari_screen` need frames that are already small and grey.
# Source: DQN (Mnih et al. 2015) for the frames, batch and width; the Atari runs of Kumar et al. 2020 for the rates.
frame_stack: 4
batch_size: 32
hidden_width: 512
critic_layers: 1
critic_learning_rate: 6.25e-5
target_update_rate: 1
target_update_every: 8000
dqn:
  updates_per_env_step: 0.25
  warmup_env_steps: 20000
  epsilon: 0.01
  epsilon_env_steps: 250000
dreamer:
  # Source: atari100k in danijar/dreamerv3, but with grey frames, and at the default size.
  atari_screen: 64
  action_repeat: 4
  frame_stack: 1
  batch_size: 16
  hidden_width: 256
  target_update_rate: 0.02
  updates_per_env_step: 0.25
  steps: 27000
efficientzero:
  # Source: LightZero's recipe for Sampled EfficientZero on Pong, for a million agent steps.
  atari_screen: 96
  action_repeat: 4
  steps: 250000
  batch_size: 256
  environments: 8
  warmup_env_steps: 2000
  sampled_actions: 5
  simulations: 50
  reanalyse_fraction: 0
  visit_temperature: 0.25
  latent_channels: 64
  hidden_width: 32
  prefix_size: 512
  random_shift: 4
  optimiser: sgd
  learning_rate: 0.2
  rate_schedule: stepped
  target_update_every: 100
  eval_episodes: 3
