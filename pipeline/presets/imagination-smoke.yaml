# The recipe of `imagination`, tiny, with a local writer. It shows that things run; its numbers mean nothing.
extends: smoke
dataset: {shards: 1, steps_per_shard: 2048}
labeller:
  every: 100
  future: 5
  template: imagination-hindsight.jinja
  play_template: imagination-play.jinja
  writer: {model: HuggingFaceTB/SmolLM2-360M-Instruct, max_tokens: 24, temperature: 0.5}
  extract: "Prediction:"
  model: sentence-transformers/all-MiniLM-L6-v2
  layer: -1
probes: {enabled: false}
awr: {arms: [baseline, real, lexical], seeds: [0], best_share: 0.5}
evaluation: {max_steps: 200}
