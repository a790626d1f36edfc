extends: small.yaml
env: {name: CartPole-v1, time_limit: 20}
dataset: {imported: poles, with_ppo: true}
