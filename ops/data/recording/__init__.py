"""A game that a person plays by hand is recorded here, and later becomes a shard."""
