# PPO, AWR and BC from frames, with a vision-language model, tiny. It shows that things run; its numbers mean nothing.
extends: smoke
env:
  name: Craftax-Classic-Pixels-v1
ppo:
  total_steps: 1024
  epochs: 1
dataset:
  shards: 1
  steps_per_shard: 256
labeller:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  inputs: image
  every: 100 # a frame takes about two seconds on two cores
  pooling: mean
awr:
  steps: 10
  arms: [baseline, real, bc]
  seeds: [0]
execution:
  label_batch_size: 4
