# A full-size study, for a GPU: Atari-100k, beside Rainbow. Also try env.name: Pong-v5 or Seaquest-v5.
extends: clip-minigrid
env:
  name: Breakout-v5
ppo:
  total_steps: 100_000
clip:
  arms: [lambda_0, lambda_0.01, lambda_0.1, lambda_1, permuted_0.1, frozen_clip, frozen_random, rainbow]
  frame_stack: 4
  clip_rewards: true
evaluation:
  episodes: 32
  max_steps: 27_000
