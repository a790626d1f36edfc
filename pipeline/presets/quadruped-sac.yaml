# Full size: SAC on DeepMind Control's quadruped_walk, with the true reward.
extends: quadruped-ppo
ppo:
  num_envs: 1
  rollout_steps: 50
  width: 1024
  depth: 2
preferences:
  methods: [sac]
  sac:
    learning_rate: 1e-4
    batch_size: 1024
