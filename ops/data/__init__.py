"""A dataset is made of shards of episodes, which are played, imported or recorded here, and exported or viewed."""
