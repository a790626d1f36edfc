"""From symbolic observations to prompts."""
