# Each offline arm of the Qwen3-4B study, fine-tuned by PPO, for GPUs.
extends: online
online:
  start: awr
