"""The arms and the networks are defined here, with one interface to every kind of checkpoint."""
