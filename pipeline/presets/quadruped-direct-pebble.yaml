# Full size: SAC on a learned reward mixed with DIRECT's, beside the true reward.
extends: quadruped-sac
preferences:
  methods: [sac, direct_pebble]
