# A full-size study, for a GPU: every ablation on MiniGrid. Also try env.name: MiniGrid-Empty-16x16-v0.
study: clip
env:
  name: MiniGrid-DoorKey-6x6-v0
ppo:
  total_steps: 500_000
  num_envs: 8
  rollout_steps: 128
  minibatches: 4
  learning_rate: 2.5e-4
  gae_lambda: 0.95
  max_grad_norm: 0.5
  snapshots: 5
clip:
  arms: [lambda_0, lambda_0.01, lambda_0.1, lambda_1, permuted_0.1, frozen_clip, frozen_random]
  probe_states: 4096
evaluation:
  episodes: 64
