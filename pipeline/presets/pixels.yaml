# The standard PPO from frames, for a GPU. AWR and BC then learn from its frames, with and without Qwen3-VL-4B.
extends: qwen3-vl-4b
env:
  name: Craftax-Pixels-v1
ppo:
  num_envs: 256 # with 1,024, an update takes over 70 GB
awr:
  arms: [auto, bc]
execution:
  gpu_memory_share: 0.6 # JAX keeps what PPO took, and vLLM must fit beside it
