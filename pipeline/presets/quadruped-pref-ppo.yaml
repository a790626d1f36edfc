# Full size: PPO on a reward learned from 2,000 comparisons, beside the true reward.
extends: quadruped-ppo
preferences:
  methods: [ppo, pref_ppo]
