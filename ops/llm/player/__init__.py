"""A language model can be the player, and choose each action from a scene in words."""
