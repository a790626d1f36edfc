# Full size: SAC on a reward learned from 2,000 comparisons, beside the true reward.
extends: quadruped-sac
preferences:
  methods: [sac, pebble]
