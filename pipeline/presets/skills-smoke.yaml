# One shipped skill, then one that a real small model tries to write. It shows that things run.
extends: skills-demo
ppo:
  total_steps: 65_536
skills:
  modules: classic/collect_wood
  proposals: 1
  writer:
    max_tokens: 160
  retries: 1
  trial_steps: 4096
  steps_per_skill: 32_768
  episode_steps: 100
  against_ppo: false
  controls: goal
  compared: [0]
evaluation:
  episodes: 128
  max_steps: 100
