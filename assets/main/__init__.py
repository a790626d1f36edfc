"""The main study asks whether a model's labels improve an agent. `graph.py` declares its assets."""
