# PPO with elliptical episodic bonuses, tiny. It shows that things run; its numbers mean nothing.
extends: ppo-smoke
ppo:
  bonus: e3b
