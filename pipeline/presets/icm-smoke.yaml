# PPO with the intrinsic curiosity module, tiny. It shows that things run; its numbers mean nothing.
extends: ppo-smoke
ppo:
  bonus: icm
