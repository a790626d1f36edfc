# Full size: PPO on a learned reward mixed with DIRECT's, beside the true reward.
extends: quadruped-ppo
preferences:
  methods: [ppo, direct_pref_ppo]
