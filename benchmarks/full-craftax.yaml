# The demo's study on the full game, cut down to run on a CPU.
extends: demo
env: {name: Craftax-Symbolic-v1}
ppo: {total_steps: 164_000, width: 64}
dataset: {shards: 2}
labeller: {every: 25, layer: 8}
awr: {steps: 300, width: 64}
