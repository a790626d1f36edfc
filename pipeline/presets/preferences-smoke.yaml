# All six methods, tiny, on Pendulum. It shows that things run; its numbers mean nothing.
extends: preferences-demo
env:
  time_limit: 32
ppo:
  total_steps: 1024
  num_envs: 4
  epochs: 1
  width: 16
preferences:
  methods: [ppo, sac, pref_ppo, pebble, direct_pref_ppo, direct_pebble]
  seeds: [0]
  pretraining_steps: 256
  round_steps: 256
  pairs: 4
  budget: 12
  segment_steps: 8
  evaluate_every: 256
  curve_episodes: 4
  reward_model:
    width: 16
    epochs: 5
  sac:
    warm_up: 128
evaluation:
  episodes: 4
