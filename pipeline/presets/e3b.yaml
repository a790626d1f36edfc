# The standard PPO with elliptical episodic bonuses, for a GPU.
extends: ppo
ppo:
  bonus: e3b
