# A full-size study, for a GPU: 200 levels of StarPilot, beside PPG. Also try env.name: CoinrunEasy-v0.
extends: clip-minigrid
env:
  name: StarpilotEasy-v0
clip:
  target: image # Procgen shows no state to describe
  arms: [lambda_0, lambda_0.01, lambda_0.1, lambda_1, permuted_0.1, frozen_clip, frozen_random, ppg]
