"""PPO with hidden states in the loop, from scratch or from an offline policy."""
