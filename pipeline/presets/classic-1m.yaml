# The best agent found for a million steps of Craftax-Classic, sized for a CPU. Its play trains the offline baseline.
env:
  name: Craftax-Classic-Symbolic-v1
ppo:
  total_steps: 1e6
  encoder: auto
  width: 256
  depth: 2
  memory: 128
  rollout_steps: 32
  epochs: 3
  minibatches: 4
  learning_rate: 1e-3
  gamma: 0.95 # a short horizon learns more from few steps
  gae_lambda: 0.7
  entropy_weight: 0.02
  max_grad_norm: 0.5
dataset:
  labelled: false
awr:
  arms: [baseline]
  seeds: [0]
  encoder: auto
  steps: 2000
  width: 256
  depth: 2
  learning_rate: 1e-3
evaluation:
  episodes: 256
  num_envs: 64
