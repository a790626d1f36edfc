# The default arms trained by PPO with the model in the loop, tiny. It shows that things run; its numbers mean nothing.
extends: smoke
awr:
  arms: [baseline]
online:
  arms: auto
  total_steps: 1024
  num_envs: 4
  rollout_steps: 64
