"""The arms, the networks, and one interface to every kind of checkpoint."""
