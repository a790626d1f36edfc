# PPO with a GRU, tiny. It shows that things run; its numbers mean nothing.
extends: ppo-smoke
ppo:
  memory: 32
