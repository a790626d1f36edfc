"""The presets are run here with their own settings, but with little work and with tiny models."""
