"""Models that turn prompts into vectors."""
