extends: small.yaml
env: {name: Craftax-Classic-Symbolic-v1, time_limit: 6}
labeller: {backend: lexical, width: 8, template: plain}
