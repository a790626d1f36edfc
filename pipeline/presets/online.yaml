# The default arms trained by PPO with Qwen3-4B in the loop, for GPUs. The dataset gives the labels' statistics.
extends: qwen3-4b
online:
  arms: auto
  total_steps: 1e8
  num_envs: 1024
  resets: optimistic
