# Steering with words, learned from ordinary play. PPO is given no goals. Each stored step is captioned with the goal
# that happens next, and the policies are then asked for each goal in wordings that no caption had.
env:
  name: Craftax-Classic-Symbolic-v1
ppo:
  total_steps: 2e6
  encoder: auto
  width: 256
  depth: 2
  rollout_steps: 32
  epochs: 3
  minibatches: 4
  learning_rate: 1e-3
  gamma: 0.95
  gae_lambda: 0.7
  entropy_weight: 0.03
  max_grad_norm: 0.5
dataset:
  shards: 2
  steps_per_shard: 65_536
  num_envs: 64
labeller:
  model: sentence-transformers/all-MiniLM-L6-v2
  every: 1
  future: 16
  captions: craftax
  template: caption
  play_template: instruction
probes:
  enabled: false
awr:
  seeds: [0, 1, 2, 3, 4, 5, 6] # twelve claims need many, since each has a wide interval
  steps: 1200
  encoder: auto
  width: 128
  depth: 2
  learning_rate: 1e-3
  critic: none # it is the caption that says which steps to copy
  early_stopping: false
  validation_share: 0.02
  label_dropout: 0.1
evaluation:
  episodes: 64
  num_envs: 64 # as in the dataset, so that the game is compiled only once for both
  max_steps: 100 # returns are only a side result here
  guidance: 1.5
steering:
  behaviours: craftax
  worlds: 64
  steps: 32
  start:
    teacher_steps: [20, 60]
    edits: [wood=3, stone=2, sapling=0, wood_pickaxe=1, wood_sword=1] # so that every goal is within reach
