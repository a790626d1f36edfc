# The best agent found for a million steps of the full game, sized for a CPU.
extends: classic-1m
env:
  name: Craftax-Symbolic-v1
ppo:
  num_envs: 128
  learning_rate: 2e-3
