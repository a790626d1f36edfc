# PPO and SAC on Pendulum, on the true reward and on 400 scripted comparisons, sized for a CPU.
study: preferences
env:
  name: Pendulum-v1
ppo:
  total_steps: 102_400
  num_envs: 16
  rollout_steps: 64
  epochs: 10
  learning_rate: 2e-3
  gamma: 0.95
  gae_lambda: 0.9
  entropy_weight: 0
  width: 64
  depth: 2
  snapshots: 1
preferences:
  methods: [ppo, sac, pref_ppo, pebble]
  pretraining_steps: 8192
  round_steps: 6144
  pairs: 40
  budget: 400
  segment_steps: 25
  evaluate_every: 6144
  reward_model:
    width: 64
    learning_rate: 1e-3
    epochs: 50
  sac:
    learning_rate: 1e-3
    batch_size: 128
    replay_period: 8
    gamma: 0.98
evaluation:
  episodes: 64
  num_envs: 64
  actions: greedy
