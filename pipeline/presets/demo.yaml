# The whole study at laptop size.
env:
  name: Craftax-Classic-Symbolic-v1
ppo:
  total_steps: 400_000
  encoder: auto
  width: 256
  depth: 2
  rollout_steps: 32
  epochs: 3
  minibatches: 4
  learning_rate: 1e-3
  gamma: 0.95 # a short horizon learns more from few steps
  gae_lambda: 0.7
  max_grad_norm: 0.5
dataset:
  shards: 2
  steps_per_shard: 8192
  num_envs: 16
labeller:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  template: brief
  every: 40
  layer: 12 # of 30; the forward pass stops there
awr:
  steps: 300
  encoder: auto
  width: 128
  depth: 2
  learning_rate: 2e-3
evaluation:
  episodes: 48
  num_envs: 16 # as in the dataset, so that the game is compiled only once for both
  max_steps: 1000
  margin: 1 # one achievement
