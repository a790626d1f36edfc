"""PPO and its variants are written in JAX. Start from `ppo.py`."""
