# Offline policies fine-tuned by PPO, tiny. It shows that things run; its numbers mean nothing.
extends: online-smoke
awr:
  arms: [baseline, real]
online:
  arms: [baseline, real]
  start: awr
