"""Language and vision models are given prompts here, and give back hidden states or replies."""
