extends: small.yaml
env: {name: "coins:Coins", time_limit: 6}
