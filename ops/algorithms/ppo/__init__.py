"""PPO in JAX. Start from `ppo.py`."""
