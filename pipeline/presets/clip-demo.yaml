# Alignment, no alignment and permuted targets on a small MiniGrid task, sized for a CPU, with SigLIP as the encoder.
extends: clip-minigrid
env:
  name: MiniGrid-DoorKey-5x5-v0
ppo:
  total_steps: 131_072
  num_envs: 16
  rollout_steps: 32
  learning_rate: 6e-4
  entropy_weight: 0.05 # keeps it exploring until the first rewards
  gamma: 0.95
  snapshots: 2
clip:
  arms: [lambda_0, lambda_0.1, permuted_0.1]
  encoder:
    model: google/siglip-base-patch16-224
  frame_size: 40
  held_out_share: 0.2
  probe_states: 8192
evaluation:
  episodes: 32
  max_steps: 60
