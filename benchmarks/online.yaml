# Three ways to use a log and 5,000 environment steps. `benchmarks/online.py` runs it.
format_version: 2
datasets: [builtin/hopper/medium-v0]
settings: {eval_seed: 2000000}
finetune: {steps: 4000, eval_every: 1000}
methods:
  Cal-QL: calql
  IQL: iql
  RLPD:
    algorithm: sac
    presets: [rlpd, quick]
    settings: {steps: 4000, eval_every: 1000, warmup_env_steps: 1000, updates_per_env_step: 1, actor_period: 1, hidden_width: 64}
