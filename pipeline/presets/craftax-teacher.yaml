# A full-game agent that two cores train within an hour, to play the dataset of a study that extends this.
extends: craftax-1m
ppo:
  total_steps: 10e6
  num_envs: 256
  learning_rate: 1.5e-3
  gamma: 0.97
