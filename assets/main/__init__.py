"""The main study. `graph.py` declares its assets."""
