# The standard locomotion table on Minari's MuJoCo sets: 5 methods x 9 datasets x 5 seeds, of 1,000,000 updates each.
#   offline-rl submit mujoco --cluster gpu
#   offline-rl report runs/mujoco
# The settings are the published ones for D4RL's sets. They were not tuned on Minari's, which hold other data.
format_version: 2
presets: [published]
datasets:
  - mujoco/halfcheetah/simple-v0
  - mujoco/halfcheetah/medium-v0
  - mujoco/halfcheetah/expert-v0
  - mujoco/hopper/simple-v0
  - mujoco/hopper/medium-v0
  - mujoco/hopper/expert-v0
  - mujoco/walker2d/simple-v0
  - mujoco/walker2d/medium-v0
  - mujoco/walker2d/expert-v0
seeds: 0-4
methods:
  BC:
    algorithm: bc
  TD3+BC:
    algorithm: td3bc
  CQL:
    algorithm: cql
  IQL:
    algorithm: iql
  ReBRAC:
    algorithm: rebrac
    # The paper's weights for medium and expert. D4RL has no simple sets, so those take the weights of medium.
    tuned:
      mujoco/halfcheetah/simple-v0: {actor_cloning_weight: 0.001, critic_cloning_weight: 0.01}
      mujoco/halfcheetah/medium-v0: {actor_cloning_weight: 0.001, critic_cloning_weight: 0.01}
      mujoco/halfcheetah/expert-v0: {actor_cloning_weight: 0.01, critic_cloning_weight: 0.01}
      mujoco/hopper/simple-v0: {actor_cloning_weight: 0.01, critic_cloning_weight: 0.01}
      mujoco/hopper/medium-v0: {actor_cloning_weight: 0.01, critic_cloning_weight: 0.01}
      mujoco/hopper/expert-v0: {actor_cloning_weight: 0.1, critic_cloning_weight: 0.1}
      mujoco/walker2d/simple-v0: {actor_cloning_weight: 0.05, critic_cloning_weight: 0.1}
      mujoco/walker2d/medium-v0: {actor_cloning_weight: 0.05, critic_cloning_weight: 0.1}
      mujoco/walker2d/expert-v0: {actor_cloning_weight: 0.01, critic_cloning_weight: 0.5}
