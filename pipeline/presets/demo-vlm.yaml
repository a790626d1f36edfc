# The demo's study from frames, with a vision-language model on a CPU. It shares the demo's PPO agent and first shard.
extends: demo
dataset:
  shards: 1
labeller:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  inputs: image
  every: 100 # a frame takes about two seconds on two cores
  pooling: mean
awr:
  steps: 200
evaluation:
  episodes: 16
execution:
  label_batch_size: 4
