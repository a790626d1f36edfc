"""AWR and behaviour cloning in torch, fed from the store. Start from `awr.py`."""
