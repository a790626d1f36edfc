# A hash stands in for a model, and is judged on 16 words that training never showed. It should gain nothing.
env: {name: "word_games:SeenWords"}
ppo: {total_steps: 8192, num_envs: 8, rollout_steps: 8, width: 16, learning_rate: 1e-2, gamma: 0}
dataset: {shards: 1, steps_per_shard: 512}
labeller: {backend: "word_games:SaltedHash", width: 256, template: plain, every: 1}
returns: {gamma: 0}
probes: {enabled: false}
awr: {arms: [baseline, real, lexical], steps: 100, batch_size: 64, width: 32, learning_rate: 3e-3, seeds: [0, 1, 2, 3, 4]}
evaluation:
  episodes: 256
  num_envs: 256
  conditions:
    unseen: {env.name: "word_games:UnseenWords"}
  verdict_under: unseen
