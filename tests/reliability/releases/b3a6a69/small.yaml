# The studies here made home.zip, and doors.yaml made bundle.zip. No file here may change, since they are in fingerprints.
ppo: {total_steps: 64, num_envs: 4, rollout_steps: 8, width: 4, depth: 1, snapshots: 1}
dataset: {shards: 1, steps_per_shard: 48, num_envs: 2}
labeller: {backend: "letters:Letters", width: 2, every: 1, template: "letters:prompt"}
awr: {steps: 2, batch_size: 8, width: 4, depth: 2, arms: [real], seeds: [0]}
evaluation: {episodes: 2}
