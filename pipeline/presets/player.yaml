# Qwen3-4B plays the full game through vLLM, for a GPU. Its episodes are the dataset, which BC learns from.
dataset:
  played_by: player
  shards: 8
  steps_per_shard: 32_768
  num_envs: 32
  labelled: false
player:
  backend: vllm
  model: Qwen/Qwen3-4B
  dtype: bfloat16
  form: harnessed
  reasoning_tokens: 1024
  temperature: 0.7
awr:
  arms: [bc]
  steps: 10_000
evaluation:
  episodes: 64
  num_envs: 64
