"""The online arms train with PPO, from scratch or from an offline policy, and their labels are made as they play."""
