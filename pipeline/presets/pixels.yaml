# The standard PPO from frames, for a GPU. AWR and BC then learn from its frames, with and without Qwen3-VL-4B.
extends: qwen3-vl-4b
env:
  name: Craftax-Pixels-v1
awr:
  arms: [auto, bc]
