# The standard PPO with the intrinsic curiosity module, for a GPU.
extends: ppo
ppo:
  bonus: icm
