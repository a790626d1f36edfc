# `instructions` in the full game, sized for a GPU.
extends: instructions
env:
  name: Craftax-Instructions-v1
ppo:
  total_steps: 50e6
  num_envs: 1024
  width: 512
  depth: 3
  learning_rate: 3e-4
dataset:
  shards: 8
  steps_per_shard: 131_072
  num_envs: 256
awr:
  steps: 20_000
  width: 512
  depth: 3
  learning_rate: 3e-4
  seeds: [0, 1, 2, 3, 4]
evaluation:
  episodes: 512
  num_envs: 512
