"""Language and vision models: prompts for them, hidden states from them, and chat."""
