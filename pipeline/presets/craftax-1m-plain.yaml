# The baseline for `craftax-1m`: plain PPO, with no encoder. Add ppo.memory or ppo.bonus for the variants.
ppo:
  total_steps: 1e6
  width: 256
  learning_rate: 6e-4
  gamma: 0.925 # a short horizon learns more from few steps
  gae_lambda: 0.625
dataset:
  labelled: false
awr:
  arms: [baseline]
  seeds: [0]
  steps: 2000
  width: 256
evaluation:
  episodes: 256
  num_envs: 64
