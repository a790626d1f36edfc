"""Imports take in NPZ trajectories, Minari datasets and checkpoints from elsewhere. Nothing is unpickled.

`finding` tells what a path holds. NPZ files are read by `archive` and `rollouts`, checked by `scanning`, compared with
earlier imports by `repeats`, and grouped by `sharding`. `from_minari` does all that for Minari. Then `imported` builds
each shard, and `catalogue` lists it. `policy` and `from_orbax` read checkpoints.
"""
