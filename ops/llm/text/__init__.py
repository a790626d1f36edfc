"""From observations to prompts."""
