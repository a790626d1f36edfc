"""CLIP-PPO: aligning a policy's latent with a frozen encoder, and testing it under disturbances."""
