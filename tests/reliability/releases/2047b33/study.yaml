# What made home.zip. Neither this file nor game.py may change, since their content is in its fingerprints.
name: released
env: {name: "game:Coin", time_limit: 6}
ppo: {total_steps: 64, num_envs: 4, rollout_steps: 8, width: 4, depth: 1, snapshots: 1}
dataset: {shards: 1, steps_per_shard: 48, num_envs: 2}
labeller: {backend: "game:Sides", width: 2, every: 1, template: brief.jinja}
awr: {steps: 2, batch_size: 8, width: 4, depth: 2, arms: [real], seeds: [0]}
evaluation: {episodes: 2}
