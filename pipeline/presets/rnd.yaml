# The standard PPO with random network distillation, for a GPU.
extends: ppo
ppo:
  bonus: rnd
