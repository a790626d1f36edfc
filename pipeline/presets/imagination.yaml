# A model behind an endpoint sees what happened next, and writes a prediction. A second model, on a GPU, reads that line.
# In play the writer predicts from the scene alone, so what it is asked steers the policy.
# Set execution.writer_url, and labeller.writer.model to the endpoint's name for its model.
extends: craftax-teacher
dataset:
  shards: 16
  steps_per_shard: 65_536
  labelled: true
labeller:
  every: 5
  future: 15
  template: imagination-hindsight.jinja
  play_template: imagination-play.jinja
  writer: {backend: openai, model: gemini-2.5-flash, max_tokens: 128}
  extract: "Prediction:"
  model: Qwen/Qwen3-4B
  layer: 24
  pooling: mean
  chat: false
  dtype: bfloat16
awr:
  arms: [auto]
  seeds: [0, 1, 2]
  steps: 100_000
  best_share: 0.5
  label_dropout: 0.1
evaluation: {episodes: 50, num_envs: 50}
steering: {behaviours: craftax, worlds: 48, start: {teacher_steps: [20, 60]}}
execution:
  request_concurrency: 64
  token_cap: 50e6 # for each run; --dry-run tells how many the study takes
