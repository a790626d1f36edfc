# Do hidden states of the scene help offline RL on Craftax-Classic, with and without the encoder?
# docs/concepts/scene-study.md has the plan. This is its first stage.
env:
  name: Craftax-Classic-Symbolic-v1
ppo:
  total_steps: 600_000
  encoder: auto
  width: 256
  depth: 2
  rollout_steps: 32
  epochs: 3
  minibatches: 4
  learning_rate: 1e-3
  gamma: 0.95
  gae_lambda: 0.7
  max_grad_norm: 0.5
dataset:
  shards: 2
  steps_per_shard: 10_000
  num_envs: 16
labeller:
  model: sentence-transformers/all-MiniLM-L6-v2
  template: scenes.jinja
  every: 1
probes:
  enabled: false
awr:
  steps: 300
  width: 128
  depth: 2
  learning_rate: 2e-3
  arms: [auto, oracle, bc]
  seeds: [0]
evaluation:
  episodes: 64
  num_envs: 16
  max_steps: 1000
  video: none
  margin: 1
  stage: 1
sweep:
  seed: [0, 1, 2, 3, 4]
  awr.encoder: [none, craftax]
