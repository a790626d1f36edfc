# A study of steering in seconds. Its teacher is hardly trained, and so presses every button.
env: {name: "buttons:Buttons"}
ppo: {total_steps: 64, num_envs: 8, rollout_steps: 8, width: 16}
dataset: {shards: 2, steps_per_shard: 800, num_envs: 4}
labeller:
  backend: buttons:ColourLabeller
  width: 4
  every: 1
  future: 1
  captions: buttons-behaviours.yaml
  template: caption
  play_template: instruction
probes: {enabled: false}
awr: {arms: [baseline, real, shuffled, lexical], steps: 60, batch_size: 64, width: 16, depth: 1, learning_rate: 2e-2,
  critic: none, label_dropout: 0.1, seeds: [0, 1, 2]}
evaluation: {episodes: 48, num_envs: 48}
steering: {behaviours: buttons-behaviours.yaml, worlds: 48, steps: 1}
