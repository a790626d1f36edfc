# SmolLM2-135M plays Classic to the end of two episodes, and BC learns from a few more steps. Its numbers mean nothing.
extends: ppo-smoke
dataset:
  played_by: player
  shards: 1
  steps_per_shard: 32
player:
  form: harnessed
  scene: brief
  history: 0
  constrained: true
  reasoning_tokens: 0
awr:
  arms: [bc]
evaluation:
  episodes: 2
  max_steps: 1000
  video: llm/0
