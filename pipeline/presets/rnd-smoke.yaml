# PPO with random network distillation, tiny. It shows that things run; its numbers mean nothing.
extends: ppo-smoke
ppo:
  bonus: rnd
