# Craftax's standard PPO, for a GPU: a billion steps of the full game. Its play trains the offline baseline.
ppo:
  total_steps: 1e9
  num_envs: 1024
  resets: optimistic
dataset:
  shards: 64
  steps_per_shard: 131_072
  num_envs: 32
  labelled: false
awr:
  arms: [baseline]
evaluation:
  episodes: 128
  num_envs: 128
