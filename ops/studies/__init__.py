"""The ops of the skills, CLIP-PPO and preferences studies."""
