"""The skills, CLIP-PPO and preferences studies keep their ops here, in one folder each."""
