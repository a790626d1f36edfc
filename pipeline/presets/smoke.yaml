# The whole study, tiny, with the real game and a real model. It shows that things run; its numbers mean nothing.
env:
  name: Craftax-Classic-Symbolic-v1
ppo:
  total_steps: 4096
  num_envs: 16
  rollout_steps: 32
  width: 32
  learning_rate: 1e-3
dataset:
  shards: 2
  steps_per_shard: 512
  num_envs: 4
labeller:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  template: brief
  every: 20
  layer: 4
awr:
  steps: 40
  batch_size: 64
  width: 32
  learning_rate: 1e-3
  seeds: [0, 1]
evaluation:
  episodes: 4
  max_steps: 100
