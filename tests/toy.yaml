# The whole graph in seconds.
env: {name: "toys:Signs", time_limit: 12}
ppo: {total_steps: 256, num_envs: 8, rollout_steps: 8, width: 16, snapshots: 4}
dataset: {shards: 2, steps_per_shard: 203, num_envs: 4}
labeller: {backend: "toys:HashLabeller", width: 6, every: 3}
awr: {arms: [baseline, real, zero, shuffled], steps: 10, batch_size: 32, width: 16, seeds: [0, 1]}
evaluation: {episodes: 6, num_envs: 4}
execution: {label_cache_gb: 0} # so that an injected fault is not hidden by an earlier answer
