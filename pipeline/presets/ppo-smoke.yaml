# The smoke study without labels, so no model is loaded. It shows that things run; its numbers mean nothing.
extends: smoke
dataset:
  labelled: false
awr:
  arms: [baseline]
  seeds: [0]
