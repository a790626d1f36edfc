extends: small.yaml
env: {name: "doors:Doors"}
