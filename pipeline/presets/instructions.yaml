# Craftax with goals in words. The teacher sees the goal, the students get only its wording, and the verdict is on
# wordings that training never showed. An episode has six instructions, so the best return is 6.
env:
  name: Craftax-Classic-Instructions-v1
ppo:
  total_steps: 400_000
  encoder: auto
  rollout_steps: 32
  width: 128
  depth: 2
  learning_rate: 2e-3
  gamma: 0.8 # an instruction lasts 16 steps at most
dataset:
  shards: 2
  steps_per_shard: 16_384
  num_envs: 32
labeller:
  model: sentence-transformers/all-MiniLM-L6-v2
  template: instructions.jinja
  every: 1
returns:
  gamma: 0.8
probes:
  enabled: false
awr:
  steps: 600
  encoder: auto
  width: 128
  depth: 2
  learning_rate: 2e-3
evaluation:
  episodes: 64
  num_envs: 64
  conditions:
    unseen: {env.split: test}
  verdict_under: unseen
