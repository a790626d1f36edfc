# Full size: PPO on DeepMind Control's quadruped_walk, with the true reward.
study: preferences
env:
  name: quadruped_walk
  time_limit: 500
ppo:
  total_steps: 1e6
  num_envs: 16
  rollout_steps: 500
  epochs: 20
  minibatches: 50
  learning_rate: 5e-5
  anneal: false
  gae_lambda: 0.9
  clip: 0.4
  entropy_weight: 0
  max_grad_norm: 0.5
  width: 256
preferences:
  methods: [ppo]
evaluation:
  actions: greedy
execution:
  checkpoint_seconds: 300
