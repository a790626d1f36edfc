# The positive control: a game in which a model is known to help. The students see 64 of a teacher's choices, and so
# only a few of the 160 nouns. The rest they can only guess, unless the model tells them what kind of thing each is.
env:
  name: Forage-v1
ppo:
  total_steps: 65_536
  rollout_steps: 16
  width: 64
  depth: 1
  learning_rate: 5e-3
  gamma: 0 # a choice has no effect on the next
dataset:
  shards: 1
  steps_per_shard: 64
labeller:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  template: forage.jinja
  chat: false
  every: 1
  layer: 12
returns:
  gamma: 0
awr:
  steps: 200
  width: 64
  learning_rate: 3e-3
evaluation:
  episodes: 64
  num_envs: 64
