"""PPO in JAX."""
