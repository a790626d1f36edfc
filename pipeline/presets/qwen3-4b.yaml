# A full-size study on text, for a GPU: Qwen3-4B's last token at layer 24 of 36.
ppo:
  total_steps: 1e9
  num_envs: 1024
  resets: optimistic
dataset:
  shards: 64
  steps_per_shard: 131_072
  num_envs: 32
  checkpoints: spread
labeller:
  model: Qwen/Qwen3-4B
  template: full
  every: 5
  layer: 24
  dtype: bfloat16
awr:
  seeds: [0, 1, 2, 3, 4]
evaluation:
  episodes: 128
  num_envs: 128
execution:
  label_batch_size: 64
  label_cache_gb: 50
