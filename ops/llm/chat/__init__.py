"""A chat model is asked in one way, whether it is the player, the writer of skills or the judge of preferences."""
