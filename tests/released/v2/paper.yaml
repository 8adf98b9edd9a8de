datasets: [released/pendulum-v0]
seeds: 0-1
settings: {hidden_width: 4, batch_size: 4, steps: 2, eval_episodes: 1, keep_checkpoints: 1, keep_policies: 1}
methods:
  Cloning: bc
  IQL (tuned):
    algorithm: iql
    tuned:
      released/pendulum-v0: {expectile: 0.8}
