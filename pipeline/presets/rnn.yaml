# The standard PPO with a GRU, for a GPU.
extends: ppo
ppo:
  memory: 512
