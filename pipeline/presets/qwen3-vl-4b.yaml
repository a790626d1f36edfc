# A full-size study on frames, for a GPU: Qwen3-VL-4B writes 256 tokens, and its last layer is averaged over them.
extends: qwen3-4b
dataset:
  shards: 16
labeller:
  backend: vllm
  model: Qwen/Qwen3-VL-4B-Instruct
  inputs: image
  every: 25
  layer: -1
  generate_tokens: 256
  pooling: mean
awr:
  arms: [baseline, real, zero, shuffled, lexical] # `untrained` would have to generate with transformers
