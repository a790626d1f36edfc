# The whole study at laptop size.
env:
  name: Craftax-Classic-Symbolic-v1
ppo:
  total_steps: 250_000
  width: 128
  learning_rate: 1e-3
dataset:
  shards: 2
  steps_per_shard: 8192
labeller:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  template: brief
  every: 20
  layer: 12 # of 30; the forward pass stops there
awr:
  steps: 300
  width: 128
  learning_rate: 1e-3
evaluation:
  episodes: 24
  max_steps: 1000
