# Every asset of the study, tiny, with a real game and a real encoder. Its numbers mean nothing.
extends: clip-demo
env:
  name: MiniGrid-Empty-5x5-v0
ppo:
  total_steps: 1024
clip:
  seeds: [0, 1]
  probe_states: 256
  robustness:
    severities: [mild, severe]
evaluation:
  episodes: 4
  max_steps: 20
